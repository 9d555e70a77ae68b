"""Checking every node before anything is stopped or started."""

import base64
import socket

from launcher import storage
from launcher.errors import Busy, Findings, LaunchError
from launcher.host import ports
from launcher.operate import intent
from launcher.plan.model import ENGINE, Plan, Program
from launcher.plan.placement import Placement
from launcher.records import runs
from launcher.storage import Json

_TIMEOUT = 300


def origin() -> str:
    """Tells this state folder's runs from others' on a node."""
    return f"{socket.gethostname()}:{storage.state_dir()}"


def check(plan: Plan, leaving: list[str], findings: Findings, door_port: int = 0) -> Placement | None:
    """Also copies the overlay to each node. Returns the engine's address, if that is on one of them."""
    if not plan.remote:
        return None
    from concurrent.futures import ThreadPoolExecutor

    contents = plan.overlay.contents() if plan.overlay else {}
    files = {target: base64.b64encode(content).decode() for target, content in contents.items()}
    siblings = [run.id for run in runs.unfinished() if run.id not in leaving] if plan.door else []
    promised = sorted({*intent.promised_ports(), door_port})  # this machine may be one of the nodes

    def ask(program: Program) -> Json | LaunchError:
        try:
            arguments = {"plan": plan.part(program), "leaving": leaving, "origin": origin(), "siblings": siblings}
            arguments["promised"] = promised
            answer: Json = plan.link.call(
                program.node, "check", _TIMEOUT, files=files if program.is_rank else {}, **arguments
            )
        except LaunchError as error:
            return error
        return answer

    with ThreadPoolExecutor(len(plan.remote)) as pool:
        answers = dict(zip((program.name for program in plan.remote), pool.map(ask, plan.remote), strict=True))
    if errors := [answer for answer in answers.values() if isinstance(answer, LaunchError)]:
        lasting = next((error for error in errors if not isinstance(error, Busy)), errors[0])
        raise type(lasting)("\n".join(dict.fromkeys(map(str, errors))))
    reports = {name: answer for name, answer in answers.items() if isinstance(answer, dict)}
    for program in plan.remote:
        for message in reports[program.name]["warnings"]:
            findings.warn(f"node {program.node}", message)
    if not (head := reports.get(ENGINE)):
        return None
    for rank in plan.ranks:
        if (build := reports[rank.name]["build"]) != head["build"]:
            builds = f"{build or 'unknown'} against {head['build'] or 'unknown'}"
            findings.warn(f"node {rank.node}", f"Its {plan.kind.title} files differ from rank 0's: {builds}.")
    host = plan.link.address(plan.ranks[0].node) if plan.host in ports.WILDCARDS else plan.host
    return Placement(port=head["port"], url=plan.url(host, head["port"]))
