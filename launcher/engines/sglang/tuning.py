"""SGLang's knobs. None shortens the context, and only the lossy ones change what clients see."""

from collections.abc import Iterator

from launcher.engines import ladders
from launcher.engines.catalogue import key_of
from launcher.engines.knobs import Knob, Situation

_GIB = 2**30
_USUAL_REQUESTS = 2048  # It derives its limit from the KV cache, and never goes below this.
_CHUNKS = ((20, 2048), (60, 4096), (160, 8192))  # A GPU with fewer GiB gets this chunk.


def knobs(situation: Situation) -> Iterator[Knob]:
    flags = situation.flags
    yield ladders.requests("MAX_RUNNING_REQUESTS", flags.number("max-running-requests", _USUAL_REQUESTS), situation)
    if (chunk := flags.value("chunked-prefill-size", str(_usual_chunk(situation)))).isdigit():  # -1 turns chunks off.
        yield ladders.tokens("CHUNKED_PREFILL_SIZE", int(chunk), situation)
    if (has_no_cache := flags.has("disable-radix-cache")) or ladders.needs_no_cache(situation):
        yield ladders.switch("DISABLE_RADIX_CACHE", has_no_cache, 0)
    # In a chain of drafts, it derives the number of draft tokens from the steps.
    is_chain = flags.has("speculative-num-steps") and flags.value("speculative-eagle-topk") == "1"
    if is_chain and situation.has_real_text:
        yield ladders.sized("SPECULATIVE_NUM_STEPS", flags.number("speculative-num-steps"), ladders.DRAFT_LENGTHS)
    if situation.gpu:
        yield from _on_a_gpu(situation)


def _usual_chunk(situation: Situation) -> int:
    if not (situation.gpu and situation.gpu.total):
        return 4096
    return next((chunk for gib, chunk in _CHUNKS if situation.gpu.total < gib * _GIB), 16384)


def _on_a_gpu(situation: Situation) -> Iterator[Knob]:
    flags = situation.flags
    # Without the flag, it works out by itself how much it can take.
    if situation.may_take_memory and flags.has("mem-fraction-static") and not flags.has("max-total-tokens"):
        yield ladders.fraction("MEM_FRACTION_STATIC", situation.memory_fraction)
    yield ladders.switch("DISABLE_OVERLAP_SCHEDULE", flags.has("disable-overlap-schedule"), -0.04)
    for flag in filter(flags.has, ("disable-cuda-graph", "disable-decode-cuda-graph", "disable-prefill-cuda-graph")):
        yield ladders.switch(key_of(flag), True, -0.1)
    if situation.is_one_machine and not (flags.has("enable-dp-attention") or flags.has("attn-dp-size")):
        yield ladders.parallelism("TP_SIZE", "DP_SIZE", flags.number("tp-size"), flags.number("dp-size"))
    yield from ladders.precision(situation, "fp8_e4m3")
