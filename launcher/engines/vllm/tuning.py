"""vLLM's knobs. None shortens the context, and only the lossy ones change what clients see."""

from collections.abc import Iterator
from dataclasses import replace

from launcher import units
from launcher.engines import ladders
from launcher.engines.flags import Flags
from launcher.engines.knobs import Choice, Knob, Limit, Situation

_GIB = 2**30
_FEW_CLIENTS = 32
_FIRST_ASYNC_BY_DEFAULT = (0, 14)


def knobs(situation: Situation) -> Iterator[Knob]:
    yield ladders.requests("MAX_NUM_SEQS", situation.flags.number("max-num-seqs", _defaults(situation)[0]), situation)
    yield _tokens(situation)
    yield from _prefix_caching(situation)
    yield from _draft_length(situation)
    if situation.gpu:  # On a CPU, vLLM ignores these or spends minutes compiling for them.
        yield from _memory(situation)
        yield _scheduling(situation)
        yield from _graphs(situation)
        yield from _parallelism(situation)
        yield from ladders.precision(situation, "fp8")


def _defaults(situation: Situation) -> tuple[int, int]:
    """Return the requests and the tokens of a step, as its server chooses them for a device."""
    if not situation.gpu:
        return 128, 2048
    memory, name = situation.gpu.total or 0, situation.gpu.name.lower()
    if memory < 70 * _GIB or "a100" in name or "gb10" in name:
        return 256, 2048
    return 1024, 16384 if memory >= 160 * _GIB else 8192


def _is_off(flags: Flags, name: str) -> bool:
    return not flags.has(name) and any(option.name == name for option in flags.options)


def _tokens(situation: Situation) -> Knob:
    present = units.size(situation.flags.value("max-num-batched-tokens", str(_defaults(situation)[1])))
    # A step needs a token for each of its requests.
    knob = ladders.tokens("MAX_NUM_BATCHED_TOKENS", present, situation, situation.flags.number("max-num-seqs"))
    if not _is_off(situation.flags, "enable-chunked-prefill"):
        return knob
    # Without chunks, a step has to hold the whole context.
    chunked = {"ENABLE_CHUNKED_PREFILL": "1"}
    return replace(
        knob, choices=tuple(replace(c, settings=c.settings | chunked) if c.settings else c for c in knob.choices)
    )


def _prefix_caching(situation: Situation) -> Iterator[Knob]:
    is_on = not _is_off(situation.flags, "enable-prefix-caching")
    if not is_on or ladders.needs_no_cache(situation):
        yield ladders.switch("ENABLE_PREFIX_CACHING", is_on, 0)


def _draft_length(situation: Situation) -> Iterator[Knob]:
    """Random prompts make a model repeat itself, so the longest drafts would always win."""
    if not situation.has_real_text:
        return
    if present := str(situation.flags.document("speculative-config").get("num_speculative_tokens", "")):
        yield ladders.sized("SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS", int(present), ladders.DRAFT_LENGTHS)
    elif present := situation.flags.value("spec-tokens"):
        yield ladders.sized("SPEC_TOKENS", int(present), ladders.DRAFT_LENGTHS)


def _memory(situation: Situation) -> Iterator[Knob]:
    if not (situation.gpu and situation.may_take_memory):
        return
    if fixed := units.size(situation.flags.value("kv-cache-memory-bytes", "0")):
        sizes = [fixed * times for times in (2, 4, 16) if fixed * times < (situation.gpu.total or 0)]
        yield replace(ladders.sized("KV_CACHE_MEMORY_BYTES", fixed, sizes, "{:.0f}".format), limit=Limit.CACHE)
    else:
        yield ladders.fraction("GPU_MEMORY_UTILIZATION", situation.memory_fraction)


def _scheduling(situation: Situation) -> Knob:
    is_usual = not situation.installation.release or situation.installation.release >= _FIRST_ASYNC_BY_DEFAULT
    flags = situation.flags
    is_on = flags.has("async-scheduling") or (is_usual and not _is_off(flags, "async-scheduling"))
    return ladders.switch("ASYNC_SCHEDULING", is_on, 0.04)


def _graphs(situation: Situation) -> Iterator[Knob]:
    if situation.flags.has("enforce-eager"):
        yield ladders.switch("ENFORCE_EAGER", True, -0.15)
    elif situation.clients[0] <= _FEW_CLIENTS:  # That mode captures a graph for every small batch size.
        present = situation.flags.value("performance-mode", "balanced")
        other = "balanced" if present == "interactivity" else "interactivity"
        yield Knob("PERFORMANCE_MODE", (Choice(present), Choice(other, {"PERFORMANCE_MODE": other})))


def _parallelism(situation: Situation) -> Iterator[Knob]:
    flags = situation.flags
    is_placed_by_hand = any(
        option.name.startswith("data-parallel-") for option in flags.without("data-parallel-size").options
    )
    if situation.is_one_machine and not is_placed_by_hand:
        sizes = flags.number("tensor-parallel-size"), flags.number("data-parallel-size")
        yield ladders.parallelism("TENSOR_PARALLEL_SIZE", "DATA_PARALLEL_SIZE", *sizes)
