"""Doing one thing wherever a Plan has a rank: on this machine, or on each of its nodes at once."""

import base64
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from launcher import storage
from launcher.errors import LaunchError
from launcher.host import nodes
from launcher.plan.model import Plan, Program
from launcher.preflight.streaming import stream
from launcher.storage import Json

Say = Callable[[str], None]
_SSH_FAILED = 255


@dataclass(frozen=True)
class Task:
    verb: str  # of the nodes' agent
    do: Callable[[Plan, dict[str, str], Say], Any]  # gets a Plan whose first rank is on the machine that runs it
    timeout: float

    def serve(self, request: Json) -> Any:
        """On a node."""
        plan = storage.decode(Plan, request["plan"])
        if plan.overlay:
            plan.overlay.stage({target: base64.b64decode(content) for target, content in request["files"].items()})

        def say(line: str) -> None:
            print(nodes.REPLY + storage.to_json({"result": {"say": line}}), flush=True)

        return {"done": self.do(plan, request["secrets"], say)}

    def everywhere(self, plan: Plan, secrets: dict[str, str], say: Say) -> dict[str, Any]:
        """By node, or by "" for this machine: the result, or the LaunchError in its place."""
        if not plan.ranks[0].node:
            try:
                return {"": self.do(plan, secrets, say)}
            except LaunchError as error:
                return {"": error}
        ranks = {rank.node: rank for rank in reversed(plan.ranks)}
        results: dict[str, Any] = {rank.node: LaunchError(f"node {rank.node} gave no answer") for rank in plan.ranks}
        lines = queue.SimpleQueue[str | None]()

        def ask(rank: Program) -> None:
            try:
                results[rank.node] = self._on_node(plan, rank, secrets, lines.put)
            except LaunchError as error:
                results[rank.node] = error
            finally:
                lines.put(None)

        for rank in ranks.values():  # as daemons, since a download must not hold up an interrupted caller
            threading.Thread(target=ask, args=(rank,), daemon=True).start()
        for _ in ranks:
            for line in iter(lines.get, None):
                say(line)
        return results

    def _on_node(self, plan: Plan, rank: Program, secrets: dict[str, str], say: Say) -> Any:
        part, results = replace(plan.part(rank), name=plan.name), []
        contents = plan.overlay.contents() if plan.overlay else {}
        files = {target: base64.b64encode(content).decode() for target, content in contents.items()}
        own = {secret.key: secrets[secret.key] for secret in part.secrets}

        def take(line: str) -> None:
            result = nodes.unwrap(rank.node, line) if nodes.REPLY in line else {}
            if "say" in result:
                say(f"node {rank.node}: {result['say']}")
            if "done" in result:
                results.append(result["done"])

        request = nodes.request(self.verb, plan=part, secrets=own, files=files)
        code, complaint = stream(plan.link.command(rank.node), request, take, self.timeout)
        if results:
            return results[0]
        if code == _SSH_FAILED:
            raise nodes.Unreachable(f"node {rank.node} is unreachable: {complaint}")
        raise LaunchError(f"node {rank.node} gave no answer ({complaint}). Check that it has this launcher's version.")
