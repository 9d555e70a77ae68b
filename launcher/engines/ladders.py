"""The knobs that every engine has, under its own keys."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from launcher.engines.knobs import Choice, Knob, Limit, Situation

DRAFT_LENGTHS = (1, 2, 3, 5, 8)
_POWERS = [2**exponent for exponent in range(2, 16)]
_FRACTIONS = (0.5, 0.8, 0.9, 0.95)
_MOST_REQUESTS = 2048
_RARELY_CACHED = 0.02


def sized(key: str, present: float, sizes: Iterable[float], label: Callable[[float], str] = "{:g}".format) -> Knob:
    others = (Choice(label(size), {key: label(size)}, size) for size in sizes if size != present)
    return Knob(key, tuple(sorted([Choice(label(present), size=present), *others], key=lambda choice: choice.size)))


def switch(key: str, is_on: bool, hope: float) -> Knob:
    """`hope` is what being on usually gains."""
    other = str(int(not is_on))
    return Knob(key, (Choice(str(int(is_on))), Choice(other, {key: other}, hope=-hope if is_on else hope)))


def requests(key: str, present: int, situation: Situation) -> Knob:
    """Limits above the load are all alike, so one of them is offered, with room for bursts."""
    fewest, most = situation.clients
    roomy = min(_MOST_REQUESTS, next((size for size in _POWERS if size >= 2 * most), _MOST_REQUESTS))
    sizes = [size for size in _POWERS if fewest / 4 <= size < min(most, _MOST_REQUESTS)]
    return replace(sized(key, present, [*sizes, *([roomy] if present < most else [])]), limit=Limit.REQUESTS)


def tokens(key: str, present: int, situation: Situation, at_least: int = 0) -> Knob:
    all_prompts = situation.clients[1] * situation.input_tokens
    least, most = (512, 32768) if situation.gpu else (256, 4096)
    least = max(least, at_least)
    reached = [size for size in _POWERS if least <= size <= most and size < all_prompts]
    if present < all_prompts:  # As with requests, one size stands for all those that the load cannot fill.
        reached += [size for size in _POWERS if max(least, all_prompts) <= size <= most][:1]
    return replace(sized(key, present, reached), limit=Limit.TOKENS)


def fraction(key: str, present: float) -> Knob:
    return replace(sized(key, present, [size for size in _FRACTIONS if size > present]), limit=Limit.CACHE)


def needs_no_cache(situation: Situation) -> bool:
    """Random prompts have nothing in common, so only real traffic can show that."""
    return situation.cached_share is not None and situation.cached_share < _RARELY_CACHED


def parallelism(tensor_key: str, data_key: str, tensor: int, data: int) -> Knob:
    gpus, choices = tensor * data, []
    for split in (size for size in range(1, gpus + 1) if gpus % size == 0):
        settings = {tensor_key: str(split), data_key: str(gpus // split)}
        choices.append(Choice(f"{split} in {gpus // split} copies", {} if split == tensor else settings, split))
    return Knob(tensor_key, tuple(choices))


def precision(situation: Situation, cache_type: str) -> Iterator[Knob]:
    """`cache_type` is the engine's name for 8 bits."""
    if not situation.is_lossy:
        return
    if (present := situation.flags.value("kv-cache-dtype", "auto")) in ("auto", "float16", "bfloat16", "bf16"):
        yield Knob("KV_CACHE_DTYPE", (Choice(present), Choice(cache_type, {"KV_CACHE_DTYPE": cache_type}, hope=0.03)))
    if not situation.flags.has("quantization"):
        yield Knob("QUANTIZATION", (Choice("none"), Choice("fp8", {"QUANTIZATION": "fp8"}, hope=0.1)))
