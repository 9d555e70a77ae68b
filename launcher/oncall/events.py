"""A run's events, in words."""

from launcher.storage import Json


def in_words(event: Json) -> str:
    """All but changes of state are indented."""
    if event["event"] == "state":
        return f"{event['state']}: {event.get('reason', '')}".rstrip(": ")
    if event["event"] in ("process started", "process ended"):
        return f"  {event['process']} (pid {event['pid']}) {event.get('how', 'started')}"
    facts = ", ".join(f"{key} {value}" for key, value in event.items() if key not in ("event", "at"))
    return f"  {event['event']}: {facts}".rstrip(": ")
