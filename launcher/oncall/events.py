"""A run's events, in words."""

from launcher.state.runs import DOOR_DIED, ROLLED_BACK
from launcher.storage import Json


def downtime(figure: Json) -> str:
    phases = ", ".join(f"{phase} {seconds:.1f}s" for phase, seconds in figure["phases"].items() if seconds >= 0.05)
    return f"no tokens for {figure['seconds']:.1f}s: {phases}".rstrip(": ")


def in_words(event: Json) -> str:
    """All but changes of state are indented."""
    if event["event"] == "state":
        return f"{event['state']}: {event.get('reason', '')}".rstrip(": ")
    if event["event"] in ("process started", "process ended"):
        return f"  {event['process']} (pid {event['pid']}) {event.get('how', 'started')}"
    if event["event"] == DOOR_DIED:
        return f"  {event['reason']}"
    if event["event"] == ROLLED_BACK:
        return f"  rolled back: {event['reason']}".rstrip(": ")
    if event["event"] == "verified":
        return f"  checks: {event.get('result')}"
    if event["event"] == "downtime":
        return f"  {downtime(event)}"
    if event["event"] == "requests cut":
        return f"  ended with {event.get('requests')} requests in flight: {event.get('why')}"
    if event["event"] == "requests at the door":
        waits = f"{event.get('waited', 0)} requests waited up to {event.get('longest_wait', 0):.1f}s"
        return f"  at the door, {waits}, and {event.get('failed', 0)} failed"
    facts = ", ".join(f"{key} {value}" for key, value in event.items() if key not in ("event", "at", "slot"))
    return f"  {event['event']}: {facts}".rstrip(": ")
