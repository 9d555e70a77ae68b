"""The deep check: on each rank's machine, the engine builds its configuration, and we look at what that leaves out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher import __version__, storage, units
from launcher.config.expansion import fill
from launcher.engines.installation import Installation
from launcher.errors import Finding, Findings, LaunchError
from launcher.host import gpus
from launcher.plan.machine import host_memory
from launcher.plan.model import Plan
from launcher.preflight import models, problems
from launcher.preflight.command_line import CommandLine, first_place
from launcher.preflight.interpreter import TIMEOUT, Interpreter, interpreter_of
from launcher.preflight.problems import Problem
from launcher.preflight.ranks import Say, Task
from launcher.storage import Json

_MEMORY_NEEDED = 3 * 2**30  # for two interpreters that have imported vLLM


@dataclass(frozen=True)
class Report:
    """Of one rank's machine."""

    problems: tuple[Problem, ...] = ()
    is_asked: bool = False
    to_fetch: int = 0
    weights: int = 0  # in bytes, of all models
    context: int = 0
    token_bytes: int = 0  # of KV cache, on one GPU
    gpu: gpus.Gpu | None = None  # the smallest that it is given, or else the largest that it may take
    memory: int = 0  # the host's


def check(plan: Plan, secrets: dict[str, str], where: Callable[[str], str]) -> Findings:
    """`where` gives a key's file and line. An engine that cannot be asked has no findings."""
    return findings_of(plan, reports(plan, secrets), where)


def reports(plan: Plan, secrets: dict[str, str]) -> dict[str, Report]:
    """By node, rank 0's first."""

    def as_report(result: object) -> Report:
        if isinstance(result, LaunchError):
            return Report((problems.unchecked(result),), is_asked=True)
        return result if isinstance(result, Report) else storage.decode(Report, result)

    return {node: as_report(result) for node, result in TASK.everywhere(plan, secrets, lambda line: None).items()}


def findings_of(plan: Plan, by_node: dict[str, Report], where: Callable[[str], str]) -> Findings:
    findings = Findings()
    for problem in dict.fromkeys(problem for report in by_node.values() for problem in report.problems):
        nodes = [node for node, report in by_node.items() if problem in report.problems]
        only = f"On node {', '.join(nodes)}: " if problem.keys and len(nodes) < len(by_node) else ""
        number = [rank.node for rank in plan.ranks].index(nodes[0])
        keys = (*(f"LAUNCH_NODE_{number}_ENV_{key}" for key in problem.keys[:1]), *problem.keys)
        findings.append(Finding(problem.level, first_place(keys, where), only + problem.message))
    return findings


def _examine(plan: Plan, secrets: dict[str, str], say: Say) -> Report:
    if (installation := plan.location.inspect()).catalogue is None:
        return Report()
    line = CommandLine.of(plan, plan.ranks[0], installation.flags())
    report, found = Report(is_asked=True, gpu=_gpu_for(plan), memory=host_memory(plan).limit), list[Problem]()
    try:
        with interpreter_of(plan, secrets) as interpreter:
            located = models.locate(interpreter, line)
            found += problems.of_models(line, located)
            weights, to_fetch = sum(one.weights for one in located), sum(one.needed for one in located)
            report = replace(report, weights=weights, to_fetch=to_fetch)
            values = [value for option in line.options for value in option.values if "${" not in value]
            around = interpreter.run("surroundings", {"paths": [*values, *(one.path for one in located if one.path)]})
            found += problems.of_files(line, around["paths"], bool(plan.container))
            if report.gpu and around["cuda"] and (driver := gpus.driver_version()):
                found += problems.of_driver(driver, around["cuda"], around["has_cuda_compatibility"])
            if plan.engine == "vllm":
                found += problems.of_sockets(around["sockets"])
            if plan.engine == "vllm" and (model := _readable_model(line, located)):
                is_cpu = _runs_on_cpu(plan, report.gpu)
                answer = _built(interpreter, installation, line, model, around["paths"], is_cpu)
                found += problems.of_config(line, answer, is_cpu)
                report = replace(report, **answer["sizes"])
    except (LaunchError, OSError) as error:
        found.append(problems.unchecked(error))
    return replace(report, problems=tuple(found))


def _gpu_for(plan: Plan) -> gpus.Gpu | None:
    request, present = plan.ranks[0].gpus, []
    with suppress(LaunchError):  # the start itself says what is wrong with the driver
        present = gpus.discover() if request.count else []
    usable = sorted((gpu for gpu in present if not gpu.unusable), key=lambda gpu: -(gpu.total or 0))
    named = [gpu for gpu in usable if gpu.visible_as in request.named or gpu.uuid.startswith(request.named)]
    return next(reversed(named or usable[: request.count]), None)


def _runs_on_cpu(plan: Plan, gpu: gpus.Gpu | None) -> bool:
    """Then the check sees just what the start will."""
    device = (plan.inherited | plan.ranks[0].env).get("VLLM_TARGET_DEVICE", "")
    return fill(device, {"LAUNCH_DEVICE": "cuda" if gpu else "cpu"}) == "cpu"


def _readable_model(line: CommandLine, located: list[models.Found]) -> str:
    """What to build the configuration from. A cached copy is read in place, which needs no network."""
    if "://" in line.model:
        raise LaunchError("vLLM would copy files from the object store")
    needed = [one for one in located if not one.model.flag.startswith("lora")]
    if any(one.state in ("refused", "unknown") for one in needed):
        return ""
    return next((one.path for one in needed if not one.model.flag and one.state == "here"), line.model)


def _built(
    interpreter: Interpreter, installation: Installation, line: CommandLine, model: str, files: Json, is_cpu: bool
) -> Json:
    """vLLM's answer. Only one that refuses nothing for certain is kept, so that a mended mistake is never held."""
    plan, rank = interpreter.plan, interpreter.plan.ranks[0]
    inputs: list[object] = [
        __version__,
        installation.signature,
        rank.argv,
        rank.env,
        plan.inherited,
        plan.unset,
        plan.folder,
    ]
    inputs += [plan.overlay and plan.overlay.tree, plan.container and plan.container.args, model, files, is_cpu]
    kept = storage.state_dir() / "engines" / f"deep-{storage.digest(inputs)[:20]}.json"
    with suppress(OSError, LaunchError, KeyError):
        return dict(storage.read_json(kept)["answer"])
    if (available := host_memory(plan).available) < _MEMORY_NEEDED + plan.policy.min_free_ram // 2:
        raise LaunchError(f"with {units.gib(available)} of memory available, it might crowd out what is running")
    # What vLLM learns of a model on the CPU must not get into the cache that it reads on the GPU.
    cache = "/tmp/launch-deep" if plan.container else str(storage.make_dir(storage.state_dir() / "engines" / "vllm"))
    options = [{"name": one.name, "words": list(map(interpreter.filled, one.words))} for one in line.options]
    request = {"model": model, "options": options, "runs_on_cpu": is_cpu}
    answer = interpreter.run("vllm_config", request, {} if is_cpu else {"VLLM_CACHE_ROOT": cache})
    refusals = [*answer["of_options"], *answer["of_config"]]
    if not answer["parsers"] and all(refusal["holds_on"] == "cpu" and not is_cpu for refusal in refusals):
        with suppress(OSError):
            storage.write_json(kept, {"answer": answer}, durable=False)
    return answer


TASK = Task("deep", _examine, 3 * TIMEOUT)
