"""vLLM's knobs. None shortens the context, and only the lossy ones change what clients see."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from launcher import units
from launcher.engines.flags import Flags
from launcher.engines.knobs import Choice, Knob, Limit, Situation

_GIB = 2**30
_POWERS = [2**exponent for exponent in range(2, 16)]
_FRACTIONS = (0.5, 0.8, 0.9, 0.95)
_DRAFT_LENGTHS = (1, 2, 3, 5, 8)
_MOST_REQUESTS, _FEW_CLIENTS = 2048, 32
_RARELY_CACHED = 0.02
_FIRST_ASYNC_BY_DEFAULT = (0, 14)


def knobs(situation: Situation) -> Iterator[Knob]:
    yield _requests(situation)
    yield _tokens(situation)
    yield from _prefix_caching(situation)
    yield from _draft_length(situation)
    if situation.gpu:  # On a CPU, vLLM ignores these or spends minutes compiling for them.
        yield from _memory(situation)
        yield _scheduling(situation)
        yield from _graphs(situation)
        yield from _parallelism(situation)
        yield from _precision(situation)


def _defaults(situation: Situation) -> tuple[int, int]:
    """Return the requests and the tokens of a step, as its server chooses them for a device."""
    if not situation.gpu:
        return 128, 2048
    memory, name = situation.gpu.total or 0, situation.gpu.name.lower()
    if memory < 70 * _GIB or "a100" in name or "gb10" in name:
        return 256, 2048
    return 1024, 16384 if memory >= 160 * _GIB else 8192


def _sized(key: str, present: float, sizes: Iterable[float], label: Callable[[float], str] = "{:g}".format) -> Knob:
    others = (Choice(label(size), {key: label(size)}, size) for size in sizes if size != present)
    return Knob(key, tuple(sorted([Choice(label(present), size=present), *others], key=lambda choice: choice.size)))


def _switch(key: str, is_on: bool, hope: float) -> Knob:
    """`hope` is what being on usually gains."""
    other = str(int(not is_on))
    return Knob(key, (Choice(str(int(is_on))), Choice(other, {key: other}, hope=-hope if is_on else hope)))


def _is_off(flags: Flags, name: str) -> bool:
    return not flags.has(name) and any(option.name == name for option in flags.options)


def _requests(situation: Situation) -> Knob:
    """Limits above the load are all alike, so one of them is offered, with room for bursts."""
    present = situation.flags.number("max-num-seqs", _defaults(situation)[0])
    fewest, most = situation.clients
    roomy = min(_MOST_REQUESTS, next((size for size in _POWERS if size >= 2 * most), _MOST_REQUESTS))
    sizes = [size for size in _POWERS if fewest / 4 <= size < min(most, _MOST_REQUESTS)]
    return replace(
        _sized("MAX_NUM_SEQS", present, [*sizes, *([roomy] if present < most else [])]), limit=Limit.REQUESTS
    )


def _tokens(situation: Situation) -> Knob:
    present = units.size(situation.flags.value("max-num-batched-tokens", str(_defaults(situation)[1])))
    all_prompts = situation.clients[1] * situation.input_tokens
    least, most = (512, 32768) if situation.gpu else (256, 4096)
    least = max(least, situation.flags.number("max-num-seqs"))  # A step needs a token for each of its requests.
    reached = [size for size in _POWERS if least <= size <= most and size < all_prompts]
    if present < all_prompts:  # As with requests, one size stands for all those that the load cannot fill.
        reached += [size for size in _POWERS if max(least, all_prompts) <= size <= most][:1]
    knob = replace(_sized("MAX_NUM_BATCHED_TOKENS", present, reached), limit=Limit.TOKENS)
    if not _is_off(situation.flags, "enable-chunked-prefill"):
        return knob
    # Without chunks, a step has to hold the whole context.
    chunked = {"ENABLE_CHUNKED_PREFILL": "1"}
    return replace(
        knob, choices=tuple(replace(c, settings=c.settings | chunked) if c.settings else c for c in knob.choices)
    )


def _prefix_caching(situation: Situation) -> Iterator[Knob]:
    """Random prompts have nothing in common, so only real traffic can show that the cache is not needed."""
    is_on = not _is_off(situation.flags, "enable-prefix-caching")
    if not is_on or (situation.cached_share is not None and situation.cached_share < _RARELY_CACHED):
        yield _switch("ENABLE_PREFIX_CACHING", is_on, 0)


def _draft_length(situation: Situation) -> Iterator[Knob]:
    """Random prompts make a model repeat itself, so the longest drafts would always win."""
    if not situation.has_real_text:
        return
    if present := str(situation.flags.document("speculative-config").get("num_speculative_tokens", "")):
        yield _sized("SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS", int(present), _DRAFT_LENGTHS)
    elif present := situation.flags.value("spec-tokens"):
        yield _sized("SPEC_TOKENS", int(present), _DRAFT_LENGTHS)


def _memory(situation: Situation) -> Iterator[Knob]:
    if not (situation.gpu and situation.may_take_memory):
        return
    if fixed := units.size(situation.flags.value("kv-cache-memory-bytes", "0")):
        sizes = [fixed * times for times in (2, 4, 16) if fixed * times < (situation.gpu.total or 0)]
        knob = _sized("KV_CACHE_MEMORY_BYTES", fixed, sizes, "{:.0f}".format)
    else:
        present = situation.memory_fraction
        knob = _sized("GPU_MEMORY_UTILIZATION", present, [size for size in _FRACTIONS if size > present])
    yield replace(knob, limit=Limit.CACHE)


def _scheduling(situation: Situation) -> Knob:
    is_usual = not situation.installation.release or situation.installation.release >= _FIRST_ASYNC_BY_DEFAULT
    flags = situation.flags
    is_on = flags.has("async-scheduling") or (is_usual and not _is_off(flags, "async-scheduling"))
    return _switch("ASYNC_SCHEDULING", is_on, 0.04)


def _graphs(situation: Situation) -> Iterator[Knob]:
    if situation.flags.has("enforce-eager"):
        yield _switch("ENFORCE_EAGER", True, -0.15)
    elif situation.clients[0] <= _FEW_CLIENTS:  # That mode captures a graph for every small batch size.
        present = situation.flags.value("performance-mode", "balanced")
        other = "balanced" if present == "interactivity" else "interactivity"
        yield Knob("PERFORMANCE_MODE", (Choice(present), Choice(other, {"PERFORMANCE_MODE": other})))


def _parallelism(situation: Situation) -> Iterator[Knob]:
    flags = situation.flags
    is_placed_by_hand = any(
        option.name.startswith("data-parallel-") for option in flags.without("data-parallel-size").options
    )
    if not situation.is_one_machine or is_placed_by_hand:
        return
    present = flags.number("tensor-parallel-size")
    gpus, choices = present * flags.number("data-parallel-size"), []
    for split in (size for size in range(1, gpus + 1) if gpus % size == 0):
        settings = {"TENSOR_PARALLEL_SIZE": str(split), "DATA_PARALLEL_SIZE": str(gpus // split)}
        choices.append(Choice(f"{split} in {gpus // split} copies", {} if split == present else settings, split))
    yield Knob("TENSOR_PARALLEL_SIZE", tuple(choices))


def _precision(situation: Situation) -> Iterator[Knob]:
    if not situation.is_lossy:
        return
    if (present := situation.flags.value("kv-cache-dtype", "auto")) in ("auto", "float16", "bfloat16"):
        yield Knob("KV_CACHE_DTYPE", (Choice(present), Choice("fp8", {"KV_CACHE_DTYPE": "fp8"}, hope=0.03)))
    if not situation.flags.has("quantization"):
        yield Knob("QUANTIZATION", (Choice("none"), Choice("fp8", {"QUANTIZATION": "fp8"}, hope=0.1)))
