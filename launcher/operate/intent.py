"""What should run under each name. It survives a reboot, and is written only under the lock."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

from launcher import storage
from launcher.records.runs import Run, names_in


@dataclass(frozen=True)
class Intent:
    name: str
    run_id: str  # its record holds the Plan
    wanted: bool = True
    root: str = ""
    retried_at: float = 0

    @property
    def run(self) -> Run:
        return Run(self.run_id)

    def write(self) -> None:
        storage.write_json(storage.state_dir() / "intents" / f"{self.name}.json", self)

    def withdraw(self) -> None:
        try:
            replace(self, wanted=False).write()
        except OSError:  # a full disk must not keep a run from stopping, and a rename needs no space
            folder = storage.state_dir() / "intents"
            (folder / f"{self.name}.json").replace(folder / f"{self.name}.stopped")


def lock() -> AbstractContextManager[None]:
    return storage.locked(storage.make_dir(storage.state_dir()))


def of(name: str) -> Intent | None:
    for suffix in ("json", "stopped") if "/" not in name and len(name) < 200 else ():
        with suppress(FileNotFoundError, PermissionError):
            found = storage.decode(Intent, storage.read_json(storage.state_dir() / "intents" / f"{name}.{suffix}"))
            return replace(found, wanted=found.wanted and suffix == "json") if found.run.exists else None
    return None


def every() -> list[Intent]:
    return list(filter(None, map(of, dict.fromkeys(name.rpartition(".")[0] for name in names_in("intents")))))
