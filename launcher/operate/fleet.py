"""Checking every node before anything is stopped or started."""

import base64

from launcher.errors import Busy, LaunchError
from launcher.host import ports
from launcher.plan.model import ENGINE, Plan, Program
from launcher.plan.placement import Placement
from launcher.storage import Json

_TIMEOUT = 300


def check(plan: Plan, leaving: list[str], origin: str) -> Placement | None:
    """Also copies the overlay to each node. Returns the engine's address, if that is on one of them."""
    if not plan.remote:
        return None
    from concurrent.futures import ThreadPoolExecutor

    contents = plan.overlay.contents() if plan.overlay else {}
    files = {target: base64.b64encode(content).decode() for target, content in contents.items()}

    def ask(program: Program) -> Json | LaunchError:
        try:
            arguments = {"plan": plan.part(program), "leaving": leaving, "origin": origin}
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
    if not isinstance(head := answers.get(ENGINE), dict):
        return None
    host = plan.link.address(plan.ranks[0].node) if plan.host in ports.WILDCARDS else plan.host
    return Placement(port=head["port"], url=plan.router_url or ports.url(host, head["port"], plan.tls))
