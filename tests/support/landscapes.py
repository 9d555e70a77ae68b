"""Invented engines for the tuning's simulation. Each gives the metric's true logarithm, or None for a failed start.

A `Served` one has vLLM's own knobs, a model of batching, and gauges. A `Blind` one has arbitrary knobs and no gauges,
so that nothing which the search assumes of engines can help it.
"""

import itertools
import math

from launcher.engines.flags import Flags
from launcher.engines.installation import Installation
from launcher.engines.knobs import Choice, Knob, Limit, Situation
from launcher.engines.registry import ENGINES
from launcher.host.gpus import Gpu
from launcher.tune.space import Signals, Space


class Landscape:
    """It adds what every kind has: knobs that interact, a cliff, starts that fail, and noise."""

    def __init__(self, rng, knobs):
        self.space = Space(tuple(knob for knob in knobs if len(knob.choices) > 1))
        self.noise, self.drift = rng.uniform(0.005, 0.03), rng.uniform(0, 0.05)
        self.pairs = [(self._region(rng, 2), rng.gauss(0, 0.04)) for _ in range(rng.randint(0, 3))]
        self.pairs += [(self._region(rng, rng.randint(1, 2)), -rng.uniform(0.3, 1.2)) for _ in range(rng.randint(0, 2))]
        self.failures = [self._region(rng, rng.randint(1, 2)) for _ in range(rng.randint(0, 2))]

    def _region(self, rng, size):
        """Some choices of so many knobs, which the present settings do not have."""
        region = {}
        for place in rng.sample(range(len(self.space.knobs)), min(size, len(self.space.knobs))):
            knob = self.space.knobs[place]
            at = rng.choice([at for at in range(len(knob.choices)) if at != knob.present])
            beyond = range(at, len(knob.choices)) if at > knob.present else range(at + 1)
            region[place] = beyond if knob.is_ordered else [at]
        return region

    def truth(self, candidate):
        def is_in(region):
            return all(candidate[place] in choices for place, choices in region.items())

        if any(map(is_in, self.failures)):
            return None
        return self.plain(candidate) + sum(effect for region, effect in self.pairs if is_in(region))

    def candidates(self):
        return itertools.product(*(range(len(knob.choices)) for knob in self.space.knobs))

    def best(self):
        scores = {candidate: score for candidate in self.candidates() if (score := self.truth(candidate)) is not None}
        return max(scores.values())

    def signals(self, candidate):
        return None


class Blind(Landscape):
    def __init__(self, rng):
        knobs, self.effects = [], []
        for number in range(rng.randint(3, 6)):
            count, is_ordered = rng.choice([(2, False), (2, False), (3, False), (4, True), (6, True)])
            present, strength = rng.randrange(count), 0.05 * rng.lognormvariate(0, 1)
            peak = rng.uniform(-1, count)
            curve = [-strength * (abs(at - peak) / 2) ** 1.5 for at in range(count)]
            self.effects.append(curve if is_ordered else [rng.gauss(0, strength) for _ in range(count)])
            settings = [{} if at == present else {f"K{number}": str(at)} for at in range(count)]
            choices = (Choice(str(at), settings[at], 2**at if is_ordered else 0) for at in range(count))
            knobs.append(Knob(f"K{number}", tuple(choices)))
        super().__init__(rng, knobs)

    def plain(self, candidate):
        return sum(effects[at] for effects, at in zip(self.effects, candidate, strict=True))


class Served(Landscape):
    def __init__(self, rng):
        self.clients, self.prompt = rng.choice([4, 16, 64, 256]), rng.choice([200, 1000, 6000])
        fraction, gpus = rng.choice([0.4, 0.7, 0.9, 0.9]), rng.choice([1, 1, 2, 4])
        words = [f"--tensor-parallel-size={gpus}"]
        sometimes = {
            f"--max-num-seqs={rng.choice([4, 8, 32, 128])}": 0.5,
            f"--max-num-batched-tokens={rng.choice([512, 2048, 16384])}": 0.4,
            "--enforce-eager": 0.3,
            "--no-async-scheduling": 0.3,
            "--no-enable-prefix-caching": 0.2,
            f"--spec-tokens={rng.choice([1, 3, 8])}": 0.3,
        }
        words += [word for word, chance in sometimes.items() if rng.random() < chance]
        installation, card = Installation("vllm"), Gpu(0, "", "card", rng.choice([24, 80]) * 2**30)
        situation = Situation(
            Flags.parse(words, installation.known_flags()), installation, card, (self.clients, self.clients),
            self.prompt, fraction, may_take_memory=True, has_real_text=True, is_lossy=rng.random() < 0.2,
        )  # fmt: skip
        super().__init__(rng, ENGINES["vllm"].knobs(situation))
        self.weights = rng.uniform(0.1, 0.35)  # They take this share of the memory.
        self.room = self.clients * rng.lognormvariate(1, 1)  # All of the memory would hold so many requests.
        self.fraction, self.saturation = fraction, rng.choice([8, 32, 128])
        self.effects = [self._effects(rng, knob) for knob in self.space.knobs]

    def _effects(self, rng, knob):
        if knob.limit in (Limit.REQUESTS, Limit.CACHE):
            return [0] * len(knob.choices)
        if knob.is_ordered:
            peak, strength = rng.uniform(0, len(knob.choices)), 0.04 * rng.lognormvariate(0, 0.8)
            return [-strength * abs(at - peak) ** 1.3 for at in range(len(knob.choices))]
        # What the engine's folder hopes for is often wrong.
        return [rng.gauss(c.hope, 0.03 + abs(c.hope)) if c.settings else 0 for c in knob.choices]

    def _batch(self, candidate):
        """How many requests are let in, and how many the cache holds."""
        fraction = self.space.size_of(Limit.CACHE, candidate) or self.fraction
        is_halved = "KV_CACHE_DTYPE" in self.space.settings(candidate)
        held = max(1, self.room * (fraction - self.weights) * (2 if is_halved else 1))
        return min(self.clients, self.space.size_of(Limit.REQUESTS, candidate) or self.clients), held

    def plain(self, candidate):
        admitted, held = self._batch(candidate)
        running, thrashing = min(admitted, held), 0.1 * min(1, max(0, admitted / held - 1))
        effects = sum(effects[at] for effects, at in zip(self.effects, candidate, strict=True))
        return math.log(running / (running + self.saturation)) - thrashing + effects

    def signals(self, candidate):
        admitted, held = self._batch(candidate)
        running = int(min(admitted, held))
        prefills = (self.space.size_of(Limit.TOKENS, candidate) or math.inf) / self.prompt
        waiting = max(self.clients - running, int(max(0, self.clients - prefills) / 2))
        return Signals(running, waiting, min(1, admitted / held), int(admitted > held))


class Topped(Served):
    """Nothing beats the present settings, and many candidates are just as good."""

    def truth(self, candidate):
        score = super().truth(candidate)
        return score and min(score, super().truth(self.space.present))
