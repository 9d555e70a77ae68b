"""Seeded changes and faults under load, behind a door: .venv/bin/python scripts/door_faults.py [--stories 20]"""

import argparse
import shutil
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))
from door_stories import play
from harness import Machine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stories", type=int, default=20)
parser.add_argument("--steps", type=int, default=10, help="in each story")
parser.add_argument("--seed", type=int, default=0, help="the first story's")
options = parser.parse_args()
served, failed = 0, 0
for seed in range(options.seed, options.seed + options.stories):
    machine = Machine(Path(tempfile.mkdtemp(prefix="door-")))
    try:
        served += play(machine, seed, options.steps, partial(print, flush=True))
        shutil.rmtree(machine.folder)
    except Exception:
        print(f"seed {seed}: FAILED; its files are in {machine.folder}\n{traceback.format_exc()}", flush=True)
        failed += 1
    finally:
        machine.power_cut()
print(f"{options.stories - failed} stories of {options.steps} steps passed, {failed} failed; {served} requests served")
sys.exit(bool(failed))
