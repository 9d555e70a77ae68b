"""Importing in this process, and reading the result back as a launch would."""

from dataclasses import dataclass

from launcher.config.envfile import read_text
from launcher.config.settings import Settings
from launcher.importing.forms import import_text
from launcher.importing.request import Request


@dataclass
class Result:
    text: str
    said: str
    values: dict


def imported(folder, text, name="file", beside=(), **request):
    for path, content in {**dict(beside), name: text}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    result = import_text(read_text(folder / name), Request(folder / name, **request))
    (folder / "profiles").mkdir(exist_ok=True)
    (folder / "profiles/A.env").touch()
    (folder / "result.env").write_text(result.text(name))
    settings = Settings(folder, {"HOME": "/home/op", "PATH": "/bin", "FROM_CALLER": "given"})
    settings.apply(folder / "result.env")
    assert settings.findings == []
    values = {key: entry.value.strip().replace(str(folder), "HERE") for key, entry in settings.current.items()}
    return Result(result.text(name), "\n".join(result.account()), values)
