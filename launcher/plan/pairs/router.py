"""The router's command line."""

import os
import shutil

from launcher.config.settings import Settings
from launcher.engines.pairing import ROLES, RoleAddress
from launcher.host import ports
from launcher.plan import options
from launcher.plan.machine import demo_dir
from launcher.plan.model import ROUTER, Plan, Program
from launcher.plan.pairs import roles
from launcher.plan.placement import port_name


def program(settings: Settings, plan: Plan, addresses: list[RoleAddress]) -> Program:
    """Its own flags in LAUNCH_ROUTER_CMD take the place of our defaults."""
    pairing = plan.kind.pairing
    beside = os.path.join(os.path.dirname(plan.command[0]), pairing.router)
    is_beside = "/" in beside and (beside.startswith(str(demo_dir())) or bool(shutil.which(beside)))
    command = options.locate_command(settings, roles.ROUTER_KEY, {}, True, beside if is_beside else pairing.router)
    if pairing.router_verb not in ("", *command) and os.path.basename(command[0]) == pairing.router:
        command = (command[0], pairing.router_verb, *command[1:])
    # The door sends a request again after a crash. The router need only pass a lost engine by.
    retries = {"retry-max-retries": "3"} if len(addresses) > len(ROLES) else {"disable-retries": ""}
    words = [*command, *pairing.router_words, "--host", plan.host if ports.is_loopback(plan.host) else "127.0.0.1"]
    words += ["--port", "${LAUNCH_PORT}", "--prometheus-port", f"${{{port_name(ROUTER, is_second=True)}}}"]
    for address in addresses:
        words += pairing.router_entry(address, ports.url(address.host, address.port))
    for flag, value in (pairing.router_defaults | retries).items():
        if not any(word.partition("=")[0] == f"--{flag}" for word in command):
            words += filter(None, (f"--{flag}", value))
    return Program(ROUTER, tuple(words), {"NO_COLOR": "1"})
