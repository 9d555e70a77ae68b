"""The lines that an engine logs only because it is watched. They are most of an idle engine's log."""

import re

_ROUTINE = re.compile(
    r'"GET /(?:metrics|health|ping|version|is_paused|is_sleeping|v1/models)/? HTTP/[\d.]+" 200\b'
    r'|"GET /is_(?:paused|sleeping) HTTP/[\d.]+" 404\b'  # they exist only in development mode
    r'|"(?:GET|POST) \S*\?launch-probe HTTP/[\d.]+" 200\b'
    # A probe's one token shows in vLLM's next statistics.
    r"|Avg prompt throughput: \d\.\d tokens/s, Avg generation throughput: 0\.\d tokens/s, Running: 0 reqs, Waiting: 0 "
)


def is_routine(line: str) -> bool:
    """A probe that failed is never routine."""
    return bool(_ROUTINE.search(line))
