"""An incident's account, logs and evidence in one archive."""

import io
import json
import os
import tarfile
import tempfile
import time
from pathlib import Path

from launcher.config import secrets
from launcher.door import history
from launcher.oncall import account, disclosure
from launcher.oncall.incident import Incident

_MOST_OF_A_FILE = 16 * 2**20
_KEPT = ("status.json", "events.jsonl", "*.log", "*.log.1", "evidence/*.json")


def write(incident: Incident, target: Path) -> None:
    """Write the archive whole or not at all, and readable only by its maker."""
    runs = dict.fromkeys(filter(None, (*incident.involved, incident.last_good)))
    values = [value for run in runs for value in (*disclosure.secrets_of(run), *disclosure.withheld(run))]
    texts = {"incident.md": account.write(incident, for_bundle=True)}
    texts |= {f"{run.id}/record.json": json.dumps(disclosure.record(run), indent=1) for run in runs}
    files = {
        f"{run.id}/{path.relative_to(run.dir)}": path
        for run in incident.involved
        for pattern in _KEPT
        for path in sorted(run.dir.glob(pattern))
    }
    if port := incident.run.read_record().door_port:
        files |= {f"door/{path.name}": path for path in (history.log_path(port), history.events_path(port))}
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        draft.touch(0o600)
        with tarfile.open(draft, "w:gz") as archive:
            for name, text in texts.items():
                _add(archive, name, secrets.redact(text, values))
            for name, path in files.items():
                if path.is_file() and not path.is_symlink():
                    _add(archive, name, secrets.redact(_end_of(path), values))
        draft.replace(target)


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        if file.seek(max(0, path.stat().st_size - _MOST_OF_A_FILE)):
            file.readline()  # It may begin in the middle of a secret.
        return os.fsdecode(file.read(_MOST_OF_A_FILE))


def _add(archive: tarfile.TarFile, name: str, text: str) -> None:
    content, entry = os.fsencode(text), tarfile.TarInfo(f"incident/{name}")
    entry.size, entry.mtime, entry.mode = len(content), time.time(), 0o600
    archive.addfile(entry, io.BytesIO(content))
