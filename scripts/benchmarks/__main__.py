import sys
import tempfile
from pathlib import Path

import after_a_crash
import fleet
import on_stand_in
import on_vllm
import through_door
from harness import Machine

QUICK = (on_stand_in.peers, on_stand_in.idle, on_stand_in.soak, on_stand_in.history, fleet.fifty_hosts)
SLOW = (through_door.door, on_vllm.check, on_vllm.share, on_vllm.sweep, after_a_crash.imported)
BENCHMARKS = {function.__name__: function for function in (*QUICK, *SLOW, after_a_crash.asleep)}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"Unknown: {', '.join(unknown)}. Known: {', '.join(BENCHMARKS)}.")
for benchmark in [BENCHMARKS[name] for name in sys.argv[1:]] or QUICK:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        try:
            benchmark(machine)
        finally:
            machine.power_cut()
