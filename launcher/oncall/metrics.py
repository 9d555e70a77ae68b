"""Status rows as Prometheus metrics, and the engines' own as scrape targets."""

import json
import time
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from launcher.state import rows
from launcher.state.runs import ENDED, SERVING
from launcher.state.status import Cause, State
from launcher.storage import Json

Sample = tuple[str, dict[str, str], float | None]  # A value of None is left out.
_MILLISECOND = 0.001
_OF_HEALTH = {
    "acceptance": ("draft_acceptance", 1),
    "drafts_lost": ("drafts_lost", 1),
    "error_share": ("error_share", 1),
    "running": ("requests_running", 1),
    "waiting": ("requests_waiting", 1),
    "kv_usage": ("kv_cache_usage", 1),
    "cache_hit_rate": ("prefix_cache_hit_rate", 1),
    "ttft_ms": ("time_to_first_token_seconds", _MILLISECOND),
    "tpot_ms": ("time_per_output_token_seconds", _MILLISECOND),
}
_MEANINGS = {
    "up": "The state is ready or degraded.",
    "serving": "Tokens come back.",
    "asleep": "The engine was put to sleep or paused.",
    "state": "1 for the present state.",
    "restarts_total": "Restarts of the run, planned ones too.",
    "crashes_total": "Restarts that nobody asked for. Each run has a series of its own.",
    "planned": "A restart or a stop that somebody asked for is under way.",
    "host_memory_used_bytes": "Held by the run's processes, without the files that they have mapped.",
    "host_memory_available_bytes": "Left under the limit that applies.",
    "host_memory_limit_bytes": "The machine's memory, or a control group's limit.",
    "held": "A hold or a sweep covers the name.",
    "on_probation": "A recent change is rolled back if it fails its clients.",
    "error_share": "The share of clients' recent requests that failed, without 401 and 429.",
    "files_changed": "Files that have changed since the start.",
    "warnings": "Warnings in the status, such as pages that do not arrive.",
    "door_waiting": "Requests that wait at the door for an engine.",
    "replica_serving": "Tokens come back from this replica.",
    "replica_request_share": "This replica's share of the last minute's requests.",
    "prefix_cache_hit_rate": "The share of the last minute's prompt tokens that were cached.",
    "replica_restarts_total": "Restarts of this replica.",
    "standby_ready": "A standby waits beside the engine.",
    "downtime_seconds_total": "From a last token to the next first one, over the run's starts and restarts.",
    "last_downtime_seconds": "From the last token to the first, at the latest start or restart.",
    "last_downtime_phase_seconds": "The same, by phase.",
    "draft_acceptance": "The share of draft tokens that are accepted.",
    "drafts_lost": "A drafter alarm stands.",
    "requests_running": "Requests that the engine works on.",
    "requests_waiting": "Requests in the engine's queue.",
    "kv_cache_usage": "The share of the KV cache that is in use.",
    "time_to_first_token_seconds": "Of recent requests.",
    "time_per_output_token_seconds": "Of recent requests.",
    "host_up": "The host answered over ssh.",
    "collected_timestamp_seconds": "When these metrics were printed.",
}


def render(status_rows: list[Json], hosts_up: Mapping[str, bool] = {}) -> str:
    """Where a name has two runs, as during a replacement, the later row stands for it."""
    samples: list[Sample] = [("host_up", {"host": host}, is_up) for host, is_up in hosts_up.items()]
    for row in {(row.get("host"), row["name"]): row for row in status_rows}.values():
        samples += _of_name(row)
    samples.append(("collected_timestamp_seconds", {}, int(time.time())))
    series: dict[str, list[str]] = {}
    for metric, labels, value in samples:
        if value is not None:
            pairs = ",".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items())
            series.setdefault(f"launch_{metric}", []).append(f"{pairs and f'{{{pairs}}}'} {float(value):.12g}")
    lines = []
    for metric, values in series.items():
        lines.append(f"# HELP {metric} {_MEANINGS[metric.removeprefix('launch_')]}")
        lines.append(f"# TYPE {metric} {'counter' if metric.endswith('_total') else 'gauge'}")
        lines += [metric + value for value in values]
    return "\n".join(lines)


def _of_name(row: Json) -> Iterator[Sample]:
    labels: dict[str, str] = {key: row[key] for key in ("host", "name") if key in row}
    engines = rows.replicas(row) or [row]
    yield "up", labels, row["state"] in SERVING
    yield "serving", labels, rows.is_serving(row)
    yield "asleep", labels, all(rows.health(engine).get("asleep") for engine in engines)
    yield "restarts_total", labels, row.get("restarts")
    for engine in engines:
        yield "crashes_total", labels | {"run": engine["run_id"]}, engine.get("crashes")
    yield "planned", labels, row["state"] in (State.RESTARTING, State.STOPPING) and row.get("cause") == Cause.ASKED
    yield "held", labels, bool(row.get("hold"))
    yield "on_probation", labels, bool(row.get("probation"))
    yield "files_changed", labels, len(row["changed_files"]) if "changed_files" in row else None
    yield "warnings", labels, len(row.get("warnings") or ())
    yield "door_waiting", labels, (row.get("door") or {}).get("waiting")
    for state in State:
        yield "state", labels | {"state": state}, state == row["state"]
    if len(engines) == 1:
        yield from _of_engine(row, labels)
        return
    for number, replica in {replica.get("replica", at): replica for at, replica in enumerate(engines)}.items():
        own = labels | {"replica": str(number)}
        yield "replica_serving", own, rows.is_serving(replica)
        yield "replica_request_share", own, replica.get("share")
        yield "replica_restarts_total", own, replica.get("restarts")
        yield from _of_engine(replica, own)


def _of_engine(row: Json, labels: dict[str, str]) -> Iterator[Sample]:
    health = rows.health(row)
    if standby := row.get("standby"):
        yield "standby_ready", labels | {"kind": standby["kind"]}, standby["state"] == "ready"
    if down := row.get("downtime"):
        yield "downtime_seconds_total", labels, down["total"]
        yield "last_downtime_seconds", labels, down["seconds"]
        yield from (
            ("last_downtime_phase_seconds", labels | {"phase": at}, span) for at, span in down["phases"].items()
        )
    for figure in ("used", "available", "limit"):
        yield f"host_memory_{figure}_bytes", labels, rows.host_memory(row).get(figure)
    for key, (metric, scale) in _OF_HEALTH.items():
        if health.get(key) is not None:
            yield metric, labels, health[key] * scale


def scrape_targets(status_rows: list[Json]) -> list[Json]:
    """List the targets for `file_sd_configs`.

    Each replica by itself: through the door, every scrape might meet another.
    """
    targets = []
    for row in status_rows:
        for at, engine in enumerate(rows.replicas(row) or [row]):
            if engine["state"] not in ENDED and engine.get("url"):
                address = urlsplit(engine["url"])
                labels = {"name": row["name"], "replica": str(engine.get("replica", at)), "__scheme__": address.scheme}
                targets.append({"targets": [address.netloc], "labels": labels})
    return targets
