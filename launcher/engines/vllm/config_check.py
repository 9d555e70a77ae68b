"""What vLLM said as it built its configuration, judged. Only what is certain to stop a start is an error."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.engines.flags import Flags
from launcher.engines.interface import ConfigCheck, Problem
from launcher.errors import did_you_mean
from launcher.storage import Json

# Linux allows 107 bytes, and vLLM names its sockets by UUID.
_LONGEST_SOCKET_FOLDER = 107 - len("/00000000-0000-0000-0000-000000000000")
_LONGEST_QUOTE = 400
# After a refusal the option is removed, to see what else is wrong. These are then still worth reporting…
_SELF_CONTAINED = ("max-model-len", "tensor-parallel-size", "quantization")
# …unless the removal itself may have changed the model or its division.
_RESHAPING = re.compile(r"hf-.*|rope-.*|config|.*revision|trust-remote-code|.*-parallel-size|nnodes")


class VllmConfigCheck(ConfigCheck):
    script = Path(__file__).parent / "in_engine/build_config.py"
    device_variable = "VLLM_TARGET_DEVICE"
    cache_variable = "VLLM_CACHE_ROOT"

    def of_sockets(self, sockets: Json) -> Iterator[Problem]:
        variable, folder = sockets["variable"], sockets["folder"]
        keys = (variable, f"ENV_{variable}")
        if (length := len(os.fsencode(folder))) > _LONGEST_SOCKET_FOLDER:
            why = f"vLLM's sockets go there, which allows {_LONGEST_SOCKET_FOLDER} characters, not {length}"
            yield Problem("error", f"{variable}={folder}: {why}. Set VLLM_RPC_BASE_PATH to a shorter folder.", keys)
        elif not sockets["is_writable"]:
            yield Problem("error", f"{variable}={folder}: vLLM's sockets go there. Make it a writable folder.", keys)

    def of_answer(self, flags: Flags, answer: Json, runs_on_cpu: bool) -> Iterator[Problem]:
        for flag, known in answer["parsers"].items():
            hint = did_you_mean(flags.value(flag), known) or f" It has {', '.join(known)}."
            yield Problem("error", f"vLLM has no such parser.{hint}", flag=flag)
        for refusal in (*answer["of_options"], *_genuine(answer["of_config"])):
            flag, quote = refusal["flag"], _quote(refusal["text"])
            if refusal["holds_on"] == "none":
                yield Problem.unchecked(quote)
            elif refusal["holds_on"] == "any" or runs_on_cpu:
                yield Problem("error", f"vLLM refuses it: {quote}", flag=flag)
            else:
                yield Problem(
                    "warning", f"only a start on the GPU can tell. Without one, vLLM says: {quote}", flag=flag
                )

    def may_keep(self, answer: Json, runs_on_cpu: bool) -> bool:
        refusals = [*answer["of_options"], *answer["of_config"]]
        return not answer["parsers"] and all(refusal["holds_on"] == "cpu" and not runs_on_cpu for refusal in refusals)


def _genuine(refusals: list[Json]) -> Iterator[Json]:
    for number, refusal in enumerate(refusals):
        if not number or refusal["flag"] in _SELF_CONTAINED:
            yield refusal
        if _RESHAPING.fullmatch(refusal["flag"]):
            return


def _quote(text: str) -> str:
    """Return whole sentences, as far as they fit."""
    text = text.removeprefix("Error: ")
    if len(text) <= _LONGEST_QUOTE:
        return text
    sentences = re.match(r".*\.(?= )", text[:_LONGEST_QUOTE])
    return sentences[0] if sentences else text[:_LONGEST_QUOTE] + "…"
