"""What the fork server holds: all that a command would import, and the work that every command would repeat."""

import copy
import gc
import importlib
import pkgutil
from dataclasses import replace

import typer
from harness import ENGINE, STANDIN

import launcher
from launcher.cli import app
from launcher.engines import catalogue, client
from launcher.engines.location import Location
from launcher.engines.registry import ENGINES
from launcher.host.ssh import Link

_PROGRAMS = {"__main__", "daemon", "in_engine", "inquiry", "plugin", "proxy", "agent", "courier"}
_SELDOM_USED = {"plots", "page"}


def _import_everything():
    for module in pkgutil.walk_packages(launcher.__path__, "launcher."):
        if not set(module.name.split(".")) & (_PROGRAMS | _SELDOM_USED):
            importlib.import_module(module.name)
    for library in ("apprise", "numpy", "scipy.special"):
        importlib.import_module(library)
    client.preload()
    catalogue.bundled("vllm")
    typer.main.get_command(app.build("up")).commands["up"].make_context("up", ["a"])  # typer imports more as it parses.


def _ask_the_stand_in_once():
    """Each test has a new state folder, and so would ask for the same flags again."""
    ask, inquiry = Location.ask, ENGINES["vllm"].inquiry
    stand_ins = (Location("vllm", tuple(ENGINE.split()), path) for path in ("", str(STANDIN / "nvml")))
    known = [((location, inquiry, {}), ask(location, inquiry, {})) for location in stand_ins]

    def remembering(location, *request):
        question = (replace(location, link=Link()), *request)
        answer = next((answer for asked, answer in known if asked == question), None)
        return copy.deepcopy(answer) or ask(location, *request)

    Location.ask = remembering


_import_everything()
_ask_the_stand_in_once()
gc.freeze()
