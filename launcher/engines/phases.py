"""Which phase a starting engine is in, by its log. Pure."""

import re

from launcher.engines.kinds import Engine

_COMPILING = "compiling"


class Phases:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._order = engine, list(dict.fromkeys(engine.phases.values()))
        # A draft model and every worker log the early lines again. The later phases do recur.
        self._early = self._order[: self._order.index(_COMPILING)] if _COMPILING in self._order else []
        self._furthest, self._is_eager = 0, False

    def see(self, line: str) -> str:
        """The phase that this line shows, if any."""
        if self._engine.eager_pattern and re.search(self._engine.eager_pattern, line):
            self._is_eager = True
        if not (phase := next((phase for fragment, phase in self._engine.phases.items() if fragment in line), "")):
            return ""
        position = self._order.index(phase) + (phase == _COMPILING and self._is_eager)
        if phase in self._early and position < self._furthest:
            return ""
        self._furthest = max(self._furthest, position)
        return self._order[position]
