"""What the head asks of all the nodes of a Plan at once, before anything is stopped or started."""

import base64
import queue
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from launcher.errors import Busy, Findings, LaunchError, Say, ignore
from launcher.host import ports
from launcher.lifecycle.create import origin
from launcher.plan.model import ENGINE, Plan, Program
from launcher.plan.placement import Placement
from launcher.state import intent, runs

_CHECK_TIMEOUT = 300


class Task(NamedTuple):
    """Work for every machine that has a rank. `do` gets a Plan whose first rank is on the machine that runs it."""

    verb: str
    do: Callable[[Plan, dict[str, str], Say], Any]
    timeout: float

    def everywhere(self, plan: Plan, secrets: dict[str, str], say: Say) -> dict[str, Any]:
        """Return each result, or the LaunchError in its place, by node. This machine's name is the empty one."""
        if not plan.ranks[0].node:
            try:
                return {"": self.do(plan, secrets, say)}
            except LaunchError as error:
                return {"": error}

        def ask(rank: Program, relay: Say) -> Any:
            share = replace(plan.for_node(rank), name=plan.name)
            own = {secret.key: secrets[secret.key] for secret in share.secrets}
            files = _overlay_files(plan)
            return plan.link.call(rank.node, self.verb, self.timeout, relay, plan=share, secrets=own, files=files)[
                "done"
            ]

        nodes = dict.fromkeys(rank.node for rank in plan.ranks)
        firsts = [next(rank for rank in plan.ranks if rank.node == node) for node in nodes]
        return dict(zip(nodes, _ask_each(firsts, ask, say), strict=True))


def _ask_each(programs: list[Program], ask: Callable[[Program, Say], Any], say: Say = ignore) -> list[Any]:
    """Ask in parallel. A LaunchError takes the place of its answer, and `say` is called in the caller's thread."""
    answers: list[Any] = [LaunchError(f"node {program.node} gave no answer") for program in programs]
    notes = queue.SimpleQueue[str | None]()

    def ask_one(at: int) -> None:
        try:
            answers[at] = ask(programs[at], notes.put)
        except LaunchError as error:
            answers[at] = error
        finally:
            notes.put(None)

    for at in range(len(programs)):
        # The threads are daemons, since a download must not hold up an interrupted caller.
        threading.Thread(target=ask_one, args=(at,), daemon=True).start()
    for _ in programs:
        for note in iter(notes.get, None):
            say(note)
    return answers


def raise_errors(answers: Iterable[object]) -> None:
    """An error that will not pass by itself decides the exit code."""
    if errors := [answer for answer in answers if isinstance(answer, LaunchError)]:
        lasting = next((error for error in errors if not isinstance(error, Busy)), errors[0])
        raise type(lasting)("\n".join(dict.fromkeys(map(str, errors))))


def _overlay_files(plan: Plan) -> dict[str, str]:
    contents = plan.overlay.contents() if plan.overlay else {}
    return {target: base64.b64encode(content).decode() for target, content in contents.items()}


def check(plan: Plan, leaving: list[str], findings: Findings, door_port: int = 0) -> Placement | None:
    """Check each node, and copy the overlay there. Returns the engine's address, if the engine is on a node."""
    if not plan.remote:
        return None
    files = _overlay_files(plan)
    facts: dict[str, Any] = {
        "leaving": leaving,
        "origin": origin(),
        "siblings": [run.id for run in runs.unfinished() if run.id not in leaving] if plan.door else [],
        "promised": sorted({*intent.promised_ports(), door_port}),  # This machine may be one of the nodes.
    }

    def ask(program: Program, _: Say) -> Any:
        own_files = files if program.is_rank else {}
        return plan.link.call(
            program.node, "check", _CHECK_TIMEOUT, plan=plan.for_node(program), files=own_files, **facts
        )

    answers, role_ports = [], dict[str, int]()
    # Two engines of a pair may be on one node, so each has to know the ports of those before it.
    for together in [[program] for program in plan.remote] if plan.has_roles else [plan.remote]:
        answers += _ask_each(together, ask)
        raise_errors(answers)
        role_ports |= answers[-1].get("role_ports", {})
        facts["promised"] = sorted({*facts["promised"], *role_ports.values()})
    reports = {program.name: answer for program, answer in zip(plan.remote, answers, strict=True)}
    for program in plan.remote:
        for message in reports[program.name]["warnings"]:
            findings.warn(f"node {program.node}", message)
    if not (head := reports.get(ENGINE)):
        return Placement(role_ports=role_ports) if role_ports else None
    for rank in plan.ranks:
        if (build := reports[rank.name]["build"]) != head["build"]:
            builds = f"{build or 'unknown'} against {head['build'] or 'unknown'}"
            findings.warn(f"node {rank.node}", f"Its {plan.kind.title} files differ from rank 0's: {builds}.")
    host = plan.link.address(plan.ranks[0].node) if plan.host in ports.WILDCARDS else plan.host
    return Placement(port=head["port"], url=plan.url(host, head["port"]))
