"""What the engine's interpreter answered, judged. Only what is certain to stop a start is an error."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from launcher.errors import did_you_mean
from launcher.preflight.command_line import CommandLine
from launcher.preflight.models import Found
from launcher.storage import Json

_FILES_OF_THE_SERVER = ("ssl-certfile", "ssl-keyfile", "ssl-ca-certs")
_LONGEST_SOCKET_FOLDER = 107 - len("/00000000-0000-0000-0000-000000000000")  # Linux's limit, and vLLM's names
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_LONGEST_QUOTE = 400
# After a refusal the option is removed, to see what else is wrong. These are then still worth reporting…
_SELF_CONTAINED = ("max-model-len", "tensor-parallel-size", "quantization")
# …unless the removal itself may have changed the model or its division.
_RESHAPING = re.compile(r"hf-.*|rope-.*|config|.*revision|trust-remote-code|.*-parallel-size|nnodes")


@dataclass(frozen=True)
class Problem:
    level: Literal["error", "warning"]
    message: str
    keys: tuple[str, ...] = ()  # the first of them that is set has the file and line


def unchecked(why: object) -> Problem:
    return Problem("warning", f"The deep check was not finished: {str(why).rstrip('.')}.")


def _at(line: CommandLine, flag: str, is_certain: bool, text: str) -> Problem:
    return Problem("error" if is_certain else "warning", f"{line.shown(flag)}: {text}", line.keys(flag))


def of_models(line: CommandLine, located: list[Found]) -> Iterator[Problem]:
    for found in located:
        flag, name = found.model.flag, found.model.name
        which = f"{name}: " if len(line.values(flag)) > 1 else ""
        if found.obstacle:
            yield _at(line, flag, True, f"{which}{found.obstacle}.")
        elif found.state == "unknown":
            yield _at(line, flag, False, f"{which}it is not here, and the hub cannot be asked ({found.why}).")
        elif found.why:
            yield _at(line, flag, False, f"{which}{found.why}.")


def of_files(line: CommandLine, paths: Json, is_in_image: bool) -> Iterator[Problem]:
    advice = "It has to be in the image, or mounted with LAUNCH_CONTAINER_ARGS." if is_in_image else "Check the path."
    for flag in _FILES_OF_THE_SERVER:
        if not line.has("headless") and (problem := paths.get(line.value(flag), {}).get("problem")):
            yield _at(line, flag, True, f"the engine cannot read it ({problem}). {advice}")


def of_sockets(sockets: Json) -> Iterator[Problem]:
    variable, folder = sockets["variable"], sockets["folder"]
    keys = (variable, f"ENV_{variable}")
    if (length := len(os.fsencode(folder))) > _LONGEST_SOCKET_FOLDER:
        why = f"vLLM's sockets go there, which allows {_LONGEST_SOCKET_FOLDER} characters, not {length}"
        yield Problem("error", f"{variable}={folder}: {why}. Set VLLM_RPC_BASE_PATH to a shorter folder.", keys)
    elif not sockets["is_writable"]:
        yield Problem("error", f"{variable}={folder}: vLLM's sockets go there. Make it a writable folder.", keys)


def of_driver(driver: str, cuda: str, has_compatibility: bool) -> Iterator[Problem]:
    oldest = _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < oldest:
        fact = f"The engine is built for CUDA {cuda}, which needs driver {oldest} or later; this one is {driver}."
        keys = ("LAUNCH_IMAGE", "LAUNCH_ENGINE_CMD")
        if has_compatibility:
            yield Problem("warning", f"{fact} It starts only if CUDA's compatibility libraries suit this GPU.", keys)
        else:
            yield Problem("error", f"{fact} Upgrade the driver, or install a build for an older CUDA.", keys)


def of_config(line: CommandLine, answer: Json, runs_on_cpu: bool) -> Iterator[Problem]:
    for flag, known in answer["parsers"].items():
        hint = did_you_mean(line.value(flag), known) or f" It has {', '.join(known)}."
        yield _at(line, flag, True, f"vLLM has no such parser.{hint}")
    for refusal in (*answer["of_options"], *_genuine(answer["of_config"])):
        flag, quote = refusal["flag"], _quote(refusal["text"])
        if refusal["holds_on"] == "none":
            yield unchecked(quote)
        elif refusal["holds_on"] == "any" or runs_on_cpu:
            yield _at(line, flag, True, f"vLLM refuses it: {quote}")
        else:
            yield _at(line, flag, False, f"only a start on the GPU can tell. Without one, vLLM says: {quote}")


def _genuine(refusals: list[Json]) -> Iterator[Json]:
    for number, refusal in enumerate(refusals):
        if not number or refusal["flag"] in _SELF_CONTAINED:
            yield refusal
        if _RESHAPING.fullmatch(refusal["flag"]):
            return


def _quote(text: str) -> str:
    """Whole sentences, as far as they fit."""
    text = text.removeprefix("Error: ")
    if len(text) <= _LONGEST_QUOTE:
        return text
    sentences = re.match(r".*\.(?= )", text[:_LONGEST_QUOTE])
    return sentences[0] if sentences else text[:_LONGEST_QUOTE] + "…"
