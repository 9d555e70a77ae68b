"""What the engine's interpreter answered, judged. Only what is certain to stop a start is an error."""

from collections.abc import Callable, Iterator

from launcher.engines.catalogue import Catalogue, key_of
from launcher.engines.flags import Flags
from launcher.engines.interface import Problem
from launcher.plan.model import Plan
from launcher.preflight.models import Found
from launcher.storage import Json

_FILES_OF_THE_SERVER = ("ssl-certfile", "ssl-keyfile", "ssl-ca-certs")
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # The keys are CUDA's major versions.


def located(problem: Problem, plan: Plan, catalogue: Catalogue) -> Problem:
    """A problem about a flag gets that flag's setting in front, and the keys that may have set it."""
    if (flag := problem.flag) is None:
        return problem
    flags = plan.ranks[0].flags
    given = (value for option in flags.options if option.name == flag for value in option.values)
    value = " ".join(given) if flag else plan.model
    setting = (key_of(flag) or "MODEL") + (f"={value[:200]}" if value else "")
    return Problem(problem.level, f"{setting}: {problem.message}", keys_of(flag, flags, catalogue))


def keys_of(flag: str, flags: Flags, catalogue: Catalogue) -> tuple[str, ...]:
    """List the keys that may have set a flag, the likeliest first. The empty name stands for the model."""
    if not flag:
        return ("MODEL", "MODEL_PATH")
    spellings = [key_of(flag), *(key for key, (found, _) in catalogue.keys.items() if found.name == flag)]
    members = [f"{key_of(flag)}__{member.upper()}" for member in _members(flags.document(flag))]
    return (*(prefix + key for key in (*spellings, *members) for prefix in ("", "FLAG_")), "EXTRA_ARGS")


def _members(document: Json) -> Iterator[str]:
    for key, value in document.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}__{inner}" for inner in _members(value))


def first_place(keys: tuple[str, ...], where: Callable[[str], str]) -> str:
    return next(filter(None, map(where, keys)), "")


def of_models(flags: Flags, models: list[Found]) -> Iterator[Problem]:
    for found in models:
        flag, name = found.model.flag, found.model.name
        which = f"{name}: " if len(flags.values(flag)) > 1 else ""
        if found.obstacle:
            yield Problem("error", f"{which}{found.obstacle}.", flag=flag)
        elif found.state == "unknown":
            yield Problem("warning", f"{which}it is not here, and the hub cannot be asked ({found.why}).", flag=flag)
        elif found.why:
            yield Problem("warning", f"{which}{found.why}.", flag=flag)


def of_files(plan: Plan, paths: Json) -> Iterator[Problem]:
    flags, is_in_image = plan.ranks[0].flags, bool(plan.container)
    advice = "It has to be in the image, or mounted with LAUNCH_CONTAINER_ARGS." if is_in_image else "Check the path."
    for flag in _FILES_OF_THE_SERVER:
        if not flags.has(plan.kind.worker_flag) and (problem := paths.get(flags.value(flag), {}).get("problem")):
            yield Problem("error", f"the engine cannot read it ({problem}). {advice}", flag=flag)


def of_driver(driver: str, cuda: str, has_compatibility: bool) -> Iterator[Problem]:
    oldest = _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < oldest:
        fact = f"The engine is built for CUDA {cuda}, which needs driver {oldest} or later; this one is {driver}."
        keys = ("LAUNCH_IMAGE", "LAUNCH_ENGINE_CMD")
        if has_compatibility:
            yield Problem("warning", f"{fact} It starts only if CUDA's compatibility libraries suit this GPU.", keys)
        else:
            yield Problem("error", f"{fact} Upgrade the driver, or install a build for an older CUDA.", keys)
