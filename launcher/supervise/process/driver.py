"""NVML, on a thread of its own: a call into a sick driver may never return."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from launcher import units
from launcher.errors import Busy
from launcher.host import gpus
from launcher.host.gpus import Gpu
from launcher.storage import Json

T = TypeVar("T")
_SNAPSHOT_PATIENCE = 1  # A restart waits for it.


class Driver:
    def __init__(self, chosen: list[Gpu], patience: float) -> None:
        self._chosen, self._patience = chosen, patience
        self._thread = ThreadPoolExecutor(1)
        self.xids = gpus.XidWatch(chosen)

    async def ask(self, question: Callable[[], T], without_gpus: T, patience: float = 0) -> T:
        """Raises Busy where the driver is broken or does not answer."""
        if not self._chosen:
            return without_gpus
        try:
            async with asyncio.timeout(patience := patience or self._patience):
                return await asyncio.get_running_loop().run_in_executor(self._thread, question)
        except TimeoutError:
            raise Busy(f"the NVIDIA driver gave no answer within {units.span(patience)}") from None

    async def refresh(self) -> list[Gpu]:
        return await self.ask(lambda: gpus.refresh(self._chosen), [])

    async def snapshot(self) -> Json:
        """Read the GPUs for the evidence of a failure, which a broken driver must not hold up."""
        nothing: Json = {"gpus": [], "gpu_telemetry": {}}
        with suppress(Busy):
            return await self.ask(self._read_all, nothing, _SNAPSHOT_PATIENCE)
        return nothing

    def let_go(self) -> None:
        """While no program runs: an open handle keeps a GPU from being reset, and the driver from being reloaded."""
        if self._chosen:
            asyncio.get_running_loop().run_in_executor(self._thread, self._close)

    def _read_all(self) -> Json:
        return {"gpus": gpus.refresh(self._chosen), "gpu_telemetry": gpus.telemetry(self._chosen)}

    def _close(self) -> None:
        self.xids.close()
        gpus.let_go()
