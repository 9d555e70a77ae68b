"""One parked process: it imports what its predecessor did, and waits."""

from __future__ import annotations

import gc
import importlib
import os
import select
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from .children import Children
from .freshness import Freshness
from .link import GIVES_UP, GO, GOING, READY, Link
from .priority import Priority
from .recorder import IMPORT, SPAWN, Recorder, changed, changes

_LOOK_EVERY = 30.0
_QUICKEST_LOOK = 0.05


@contextmanager
def _output_kept_back() -> Iterator[None]:
    """The log is the serving engine's until this one's turn has come."""
    with tempfile.TemporaryFile() as kept:
        real = {number: os.dup(number) for number in (1, 2)}
        for number in real:
            os.dup2(kept.fileno(), number)
        yield
        sys.stdout.flush()
        for number, file in real.items():
            os.dup2(file, number)
            os.close(file)
        kept.seek(0)
        os.write(1, kept.read())


def _set_variables(wanted: dict[str, str | None]) -> None:
    for name, value in wanted.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class Parking:
    def __init__(self, link: Link, recorder: Recorder, children: Children, is_root: bool) -> None:
        self._link, self._recorder, self._children, self._is_root = link, recorder, children, is_root
        self._priority, self._freshness = Priority(), Freshness()
        self._order: dict[str, Any] = {}
        self._importing, self._looked_at = "", 0.0
        self._start_cuda: Any = None

    def until_called(self, steps: list[list[Any]], is_own: bool, avoided: list[str]) -> dict[str, Any]:
        """Returns the order to go on. Without one, the process ends here."""
        if self._is_root and steps:
            self._priority.lower()
        for number, (_, can_be_parked, variables) in enumerate(step for step in steps if step[0] == SPAWN):
            if can_be_parked:
                self._children.park(number, changed(self._recorder.environ, variables))
        with _output_kept_back():
            sys.meta_path.insert(0, self)
            self._import([step for step in steps if step[0] == IMPORT and step[1] not in avoided], is_own)
            sys.meta_path.remove(self)
            gc.freeze()  # vLLM collects garbage again and again as it starts, and would walk every module each time.
            if self._start_cuda:
                sys.modules["torch._C"]._cuda_init = self._start_cuda  # type: ignore[attr-defined]
            if not self._order:
                self._freshness.note_imports()
                self._wait()
        self._link.close()
        return self._order

    def _import(self, steps: list[list[Any]], is_own: bool) -> None:
        """Import each under the variables that the engine had set by then.

        It sets them itself later, so they are undone.
        """
        undone: dict[str, str | None] = {}
        for _, self._importing, variables in steps:
            now = dict(os.environ)
            lacking = changes(now, changed(self._recorder.environ, variables))
            if self._order or (lacking and not is_own):  # Another Plan may set others.
                break
            undone = {**{name: now.get(name) for name in lacking}, **undone}
            _set_variables(lacking)
            try:
                importlib.import_module(self._importing)
            except BaseException as error:
                if isinstance(error, ModuleNotFoundError) and error.name == self._importing:
                    continue  # The engine only tried this module, and none of its code has run.
                if self._order:
                    raise
                self._give_up(f"importing {self._importing} failed: {error!r}", avoid=self._importing)
        _set_variables(undone)

    def find_spec(self, *_: object) -> None:
        """This is called for every module, which is how a process that imports keeps listening."""
        core: Any = sys.modules.get("torch._C")
        if not self._start_cuda and hasattr(core, "_cuda_init"):
            self._start_cuda, core._cuda_init = core._cuda_init, self._refuse_cuda
        if not self._order and time.monotonic() > self._looked_at + _QUICKEST_LOOK:
            self._looked_at = time.monotonic()
            if self._link.has_news():
                self._obey()

    def _refuse_cuda(self) -> None:
        """An exception would not do: a module that catches it concludes that there is no GPU."""
        if not self._order:
            self._give_up(f"importing {self._importing} starts CUDA", avoid=self._importing)
        self._start_cuda()

    def _wait(self) -> None:
        children, has_told = list(self._children.parked.values()), False
        while not self._order:
            if not has_told and all(child.is_ready for child in children):
                self._link.send(READY)
                has_told = True
            news = select.select([self._link, *(child.link for child in children)], [], [], _LOOK_EVERY)[0]
            if self._link in news:
                return self._obey()
            for child in (child for child in children if child.link in news):
                if (message := child.link.receive())["is"] != READY:
                    self._give_up(message["why"], message.get("avoid", ""))
                child.is_ready = True
            if not self._recorder.is_wanted:
                self._give_up("the engine has started without it")
            self._require_fresh()
        return None

    def _obey(self) -> None:
        if (order := self._link.receive())["is"] != GO:
            os._exit(0)
        self._priority.restore()
        self._require_fresh()
        self._order = order
        self._link.send(GOING)

    def _require_fresh(self) -> None:
        if change := self._freshness.change():
            self._give_up(change)

    def _give_up(self, why: str, avoid: str = "") -> NoReturn:
        self._link.send(GIVES_UP, why=why[:500], avoid=avoid)
        os._exit(1)
