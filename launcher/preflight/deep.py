"""The deep check: on each rank's machine, the engine builds its configuration, and we look at what that leaves out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from launcher import __version__, storage, units
from launcher.config.expansion import fill
from launcher.engines import scripts
from launcher.engines.interface import ConfigCheck, Problem
from launcher.engines.pairing import ROLES
from launcher.errors import Finding, Findings, LaunchError, Say, ignore
from launcher.host import gpus
from launcher.nodes.requests import Task
from launcher.plan.machine import host_memory
from launcher.plan.model import Plan
from launcher.plan.pairs import roles
from launcher.preflight import models, problems
from launcher.preflight.sandbox import Sandbox, sandbox_of
from launcher.storage import Json

_MEMORY_NEEDED = 3 * 2**30  # Two interpreters that have imported vLLM need this much.


@dataclass(frozen=True)
class Report:
    """What the deep check has found on one rank's machine."""

    problems: tuple[Problem, ...] = ()
    is_asked: bool = False
    to_fetch: int = 0
    weights: int = 0  # All models together have this many bytes.
    context: int = 0
    token_bytes: int = 0  # A token takes this much KV cache on one GPU.
    gpu: gpus.Gpu | None = None  # This is the smallest GPU that is given, or else the largest that may be taken.
    memory: int = 0  # This is the host's memory.


def check(plan: Plan, secrets: dict[str, str], where: Callable[[str], str]) -> Findings:
    """`where` gives a key's file and line. An engine that cannot be asked has no findings."""
    found = (findings_of(one, reports(one, secrets), place) for one, place in each_role(plan, where))
    return Findings(dict.fromkeys(finding for findings in found for finding in findings))


def each_role(plan: Plan, where: Callable[[str], str]) -> Iterator[tuple[Plan, Callable[[str], str]]]:
    """Yield a Plan of each role's engines, with the places of its keys. Without roles, that is the Plan itself."""
    if not plan.has_roles:
        yield plan, where
        return
    for role in ROLES:
        engines = tuple(rank for rank in plan.ranks if rank.role == role)
        yield replace(plan, programs=engines), partial(_place_for_role, where, role)


def _place_for_role(where: Callable[[str], str], role: str, key: str) -> str:
    return where(roles.key_for(role, key)) or where(key)


def reports(plan: Plan, secrets: dict[str, str]) -> dict[str, Report]:
    """Return the reports by node, rank 0's first."""

    def as_report(result: object) -> Report:
        if isinstance(result, LaunchError):
            return Report((Problem.unchecked(result),), is_asked=True)
        return result if isinstance(result, Report) else storage.decode(Report, result)

    return {node: as_report(result) for node, result in TASK.everywhere(plan, secrets, ignore).items()}


def findings_of(plan: Plan, by_node: dict[str, Report], where: Callable[[str], str]) -> Findings:
    findings = Findings()
    for problem in dict.fromkeys(problem for report in by_node.values() for problem in report.problems):
        nodes = [node for node, report in by_node.items() if problem in report.problems]
        only = f"On node {', '.join(nodes)}: " if problem.keys and len(nodes) < len(by_node) else ""
        number = [rank.node for rank in plan.ranks].index(nodes[0])
        keys = (*(f"LAUNCH_NODE_{number}_ENV_{key}" for key in problem.keys[:1]), *problem.keys)
        findings.append(Finding(problem.level, problems.first_place(keys, where), only + problem.message))
    return findings


def _examine(plan: Plan, secrets: dict[str, str], say: Say) -> Report:
    if (installation := plan.location.inspect()).catalogue is None:
        return Report()
    flags, config_check = plan.ranks[0].flags, plan.kind.config_check
    report, found = Report(is_asked=True, gpu=gpu_for(plan), memory=host_memory(plan).limit), list[Problem]()
    try:
        with sandbox_of(plan, secrets) as sandbox:
            located = models.locate(sandbox)
            found += problems.of_models(flags, located)
            weights, to_fetch = sum(one.weights for one in located), sum(one.needed for one in located)
            report = replace(report, weights=weights, to_fetch=to_fetch)
            around = _surroundings(sandbox, located)
            found += problems.of_files(plan, around["paths"])
            if report.gpu and around["cuda"] and (driver := gpus.driver_version()):
                found += problems.of_driver(driver, around["cuda"], around["has_cuda_compatibility"])
            if config_check:
                found += config_check.of_sockets(around["sockets"])
            if config_check and (model := _readable_model(plan, located)):
                is_cpu = _runs_on_cpu(plan, config_check, report.gpu)
                answer = _built(sandbox, config_check, [installation.signature, around["paths"]], model, is_cpu)
                found += config_check.of_answer(flags, answer, is_cpu)
                report = replace(report, **answer["sizes"])
    except (LaunchError, OSError) as error:
        found.append(Problem.unchecked(error))
    catalogue = installation.known_flags()
    return replace(report, problems=tuple(problems.located(problem, plan, catalogue) for problem in found))


def _surroundings(sandbox: Sandbox, located: list[models.Found]) -> Json:
    plan = sandbox.plan
    values = [value for option in plan.ranks[0].flags.options for value in option.values if "${" not in value]
    request = {
        "paths": [*values, *(one.path for one in located if one.path)],
        "socket_variable": plan.kind.socket_variable,
        "compatibility_variable": plan.kind.compatibility_variable,
    }
    return sandbox.run(scripts.SHARED / "surroundings.py", request)


def gpu_for(plan: Plan) -> gpus.Gpu | None:
    request, present = plan.ranks[0].gpus, []
    with suppress(LaunchError):  # The start itself says what is wrong with the driver.
        present = gpus.discover() if request.count else []
    usable = sorted((gpu for gpu in present if not gpu.unusable), key=lambda gpu: -(gpu.total or 0))
    named = [gpu for gpu in usable if gpu.visible_as in request.named or gpu.uuid.startswith(request.named)]
    return next(reversed(named or usable[: request.count]), None)


def _runs_on_cpu(plan: Plan, config_check: ConfigCheck, gpu: gpus.Gpu | None) -> bool:
    """Return whether it runs on the CPU. The check then sees just what the start will."""
    device = (plan.inherited | plan.ranks[0].env).get(config_check.device_variable, "")
    return fill(device, {"LAUNCH_DEVICE": "cuda" if gpu else "cpu"}) == "cpu"


def _readable_model(plan: Plan, located: list[models.Found]) -> str:
    """Return what to build the configuration from. A cached copy is read in place, which needs no network."""
    if "://" in plan.model:
        raise LaunchError(f"{plan.kind.title} would copy files from the object store")
    needed = [one for one in located if one.model.kind != "adapter"]
    if any(one.state in ("refused", "unknown") for one in needed):
        return ""
    return next((one.path for one in needed if not one.model.flag and one.state == "here"), plan.model)


def _built(sandbox: Sandbox, config_check: ConfigCheck, stamps: list[object], model: str, is_cpu: bool) -> Json:
    """Return the engine's answer, which is kept for as long as the Plan and the `stamps` of its files are the same."""
    plan, rank = sandbox.plan, sandbox.plan.ranks[0]
    inputs = [__version__, stamps, model, is_cpu, rank.argv, rank.env, plan.inherited, plan.unset, plan.folder]
    inputs += [plan.overlay and plan.overlay.tree, plan.container and plan.container.args]
    kept = storage.state_dir() / "engines" / f"deep-{storage.digest(inputs)[:20]}.json"
    with suppress(OSError, LaunchError, KeyError):
        return dict(storage.read_json(kept)["answer"])
    if (available := host_memory(plan).available) < _MEMORY_NEEDED + plan.policy.min_free_ram // 2:
        raise LaunchError(f"with {units.gib(available)} of memory available, it might crowd out what is running")
    # What the engine learns of a model on the CPU must not get into the cache that it reads on the GPU.
    cache = "/tmp/launch-deep" if plan.container else str(storage.make_dir(kept.with_name(plan.engine)))
    options = [{"name": option.name, "words": option.words} for option in rank.flags.mapped(sandbox.filled).options]
    request = {"model": model, "options": options, "runs_on_cpu": is_cpu}
    env = {config_check.cache_variable: cache} if config_check.cache_variable and not is_cpu else {}
    answer = sandbox.run(config_check.script, request, env)
    if config_check.may_keep(answer, is_cpu):
        with suppress(OSError):
            storage.write_json(kept, {"answer": answer}, durable=False)
    return answer


TASK = Task("deep", _examine, 3 * scripts.TIMEOUT)
