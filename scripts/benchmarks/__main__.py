import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from harness import Machine

QUICK = ("peers", "idle", "soak", "history", "fifty_hosts")
# Each is imported only when asked for: a GPU machine may have none of the others' packages.
MODULES = {
    "on_stand_in": ("peers", "idle", "soak", "history"),
    "fleet": ("fifty_hosts",),
    "through_door": ("door", "bad_neighbours"),
    "conversations": ("affinity", "hot_keys", "cached_turns"),
    "on_vllm": ("check", "share", "sweep"),
    "changes": ("bad_changes", "sound_changes"),
    "cost_of_checks": ("checks",),
    "after_a_crash": ("imported", "asleep", "in_a_row"),
    "tuning": ("tune_poor", "tune_latency", "first_round"),
}
HOMES = {name: module for module, names in MODULES.items() for name in names}

if unknown := set(sys.argv[1:]) - set(HOMES):
    sys.exit(f"Unknown: {', '.join(unknown)}. Known: {', '.join(HOMES)}.")
for name in sys.argv[1:] or QUICK:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(os.environ.get("BENCH_FOLDER", folder)))
        try:
            getattr(import_module(HOMES[name]), name)(machine)
        finally:
            machine.power_cut()
