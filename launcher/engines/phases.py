"""Which phase a starting engine is in, by its log. Pure."""

import re

from launcher.engines.kinds import Engine

_COMPILING = "compiling"


class Phases:
    """They only go forward, since a draft model and every worker log the early lines again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ahead = list(dict.fromkeys(engine.phases.values()))
        self._is_eager = False

    def see(self, line: str) -> str:
        """The phase that this line begins, if any."""
        if self._engine.eager_pattern and re.search(self._engine.eager_pattern, line):
            self._is_eager = True
        phase = next((phase for fragment, phase in self._engine.phases.items() if fragment in line), "")
        if phase not in self._ahead:
            return ""
        position = self._ahead.index(phase) + (phase == _COMPILING and self._is_eager)
        phase, *self._ahead = self._ahead[position:]
        return phase
