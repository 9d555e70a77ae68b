"""What all the starts of a sweep or a tuning share: the node, the benchmark, the deadline and the progress."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher import units
from launcher.errors import Interrupted, LaunchError
from launcher.sweep.run.arms import Arms
from launcher.sweep.run.bench import Bench
from launcher.sweep.run.production import ProductionPause
from launcher.sweep.run.progress import Progress
from launcher.sweep.spec import Spec
from launcher.sweep.store import Sweep

_LONGEST_WAIT = 10**6  # A timer cannot be set to infinity.


class Rig:
    def __init__(self, sweep: Sweep, spec: Spec, arms: Arms, pause: ProductionPause, progress: Progress) -> None:
        self.pause, self.progress = pause, progress
        self.bench = Bench(sweep, spec, arms.control, arms.composition.installation)
        self._sweep, self._cell_timeout = sweep, spec.cell_timeout
        self._ends_at = time.monotonic() + (spec.deadline or math.inf)

    def check_deadline(self, _: object = None) -> None:
        if time.monotonic() >= self._ends_at:
            raise Interrupted("the deadline (SWEEP_DEADLINE) passed")

    def timeout(self) -> float:
        self.check_deadline()
        return min(self._cell_timeout, self._ends_at - time.monotonic(), _LONGEST_WAIT)

    @contextmanager
    def in_use(self, on_cleanup: Callable[[], None]) -> Iterator[None]:
        """However the work ends, restore production and record what went wrong.

        `on_cleanup` is called first, so that the caller can stop interrupting.
        """
        problems = []
        try:
            yield
        except (Interrupted, LaunchError, OSError) as cause:
            problems.append(f"{cause} (--resume goes on from here)")
        except BaseException as cause:
            problems.append(f"ended by {type(cause).__name__} (--resume goes on from here)")
            raise
        finally:
            try:
                on_cleanup()
                self.bench.close()
            except (Interrupted, LaunchError, OSError) as error:
                problems.append(f"the benchmark could not be ended: {error}")
            finally:
                problems += self.pause.restore()
                self._sweep.update(problems=problems, ended_at=units.timestamp(), pace=self.progress.pace)
