"""Keeping an engine's first-time costs out of the cells.

Kernels are compiled when a shape is first seen, and are then kept on disk. So only the first round would pay for them.
"""

import os
import random
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from launcher.engines.client import EngineClient, ProbeFailed
from launcher.plan import path
from launcher.state.runs import Run
from launcher.supervise.process.logs import Log
from launcher.sweep.run.measure import cards_of
from launcher.sweep.spec import Cell

_WIDEST = 256
_TOKENS_ON_A_GPU, _TOKENS_ON_A_CPU = 2**16, 2**11  # Once the long prompts add up to this, the rest are short.
_USUAL_PROMPT, _SHORT_PROMPT = 512, 8
_REPLIES = range(8, 40)  # Replies that end one by one take the batch through its smaller sizes.
_TOKEN_IDS = range(10, 100)  # Every vocabulary has these.
_WORDS = ("a", "in", "of", "on", "to", "it", "is", "at")  # Each is one token.


class WarmUp:
    """Rehearses each shape of load once in an engine's life."""

    def __init__(self, run: Run, api: EngineClient, timeout: Callable[[], float]) -> None:
        self._api, self._timeout = api, timeout
        self._budget = _TOKENS_ON_A_GPU if cards_of(run) else _TOKENS_ON_A_CPU
        self._context = api.context_length(timeout())
        self._has_router = bool(path.behind_router(run.plan))  # A router may take only text.
        self._widest: dict[int, int] = {}  # The keys are prompt lengths.

    def before(self, cell: Cell) -> None:
        length, width = cell.input_tokens or _USUAL_PROMPT, min(cell.concurrency, _WIDEST)
        if width <= self._widest.get(length, 0):
            return
        self._widest[length] = width
        if self._context:
            length = max(1, min(length, self._context - _REPLIES.stop))
        long_ones = max(1, self._budget // length)
        lengths = [length if number < long_ones else _SHORT_PROMPT for number in range(width)]
        with ThreadPoolExecutor(width) as pool:
            list(pool.map(self._send, lengths, range(width)))

    def _send(self, length: int, number: int) -> None:
        # If the engine fails under this load, the cell will say so, and a search for capacity needs that answer.
        with suppress(ProbeFailed):
            ids, words = random.choices(_TOKEN_IDS, k=length), " ".join(random.choices(_WORDS, k=length))
            self._api.complete(
                words if self._has_router else ids, _REPLIES[number % len(_REPLIES)], self._timeout(), exactly=True
            )


class CompileWatch:
    """Tells whether the engine has compiled a kernel since this was made.

    The log names each kernel only once, and a container's cache is out of sight, so it takes both.
    """

    def __init__(self, run: Run) -> None:
        engine, rank = run.plan.kind, run.plan.ranks[0]
        seen = {**os.environ, **rank.env}
        folders = (seen.get(name, usual) for name, usual in engine.lasting_caches(seen).items())
        self._caches = [Path(run.plan.folder, os.path.expanduser(folder)) for folder in folders]
        self._kernels = self._cached()
        self._pattern, self._log = engine.compile_pattern, Log(run.log(rank.name))
        self._log.begin(self._log.size())

    def _cached(self) -> set[Path]:
        return {kernel for folder in self._caches for kernel in folder.glob("*")}

    def has_compiled(self) -> bool:
        is_logged = self._pattern and any(re.search(self._pattern, line) for line in self._log.new_lines())
        return bool(is_logged or self._cached() - self._kernels)
