"""The supervisor's logger. Every entry is an event of the run; a warning or an error also goes to supervisor.log."""

from collections.abc import Callable
from types import SimpleNamespace

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

_NOT_IN_EVENTS = ("run", "exception")


def logger_of(
    run_id: str, record: Callable[..., None], complain: Callable[[str], None], redact: Callable[[str], str]
) -> FilteringBoundLogger:
    def hide_secrets(_: object, level: str, entry: EventDict) -> EventDict:
        return {key: redact(value) if isinstance(value, str) else value for key, value in entry.items()}

    def record_event(_: object, level: str, entry: EventDict) -> EventDict:
        facts = {key: value for key, value in entry.items() if key not in _NOT_IN_EVENTS}
        record(**{"process" if key == "program" else key: value for key, value in facts.items()})
        if level == "info":
            raise structlog.DropEvent
        return entry

    logger: FilteringBoundLogger = structlog.wrap_logger(
        SimpleNamespace(warning=complain, error=complain),
        processors=[
            structlog.processors.format_exc_info,
            hide_secrets,
            record_event,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
        ],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
    )
    return logger.bind(run=run_id)
