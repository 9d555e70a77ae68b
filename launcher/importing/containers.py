"""`docker run` and `podman run`. The readers of Compose and Kubernetes files come here too, by writing one."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from launcher.engines.registry import ENGINES
from launcher.host.containers import with_last_mounts
from launcher.importing import deferred
from launcher.importing.command import Command, Image
from launcher.importing.documents import pairs

_CLIENTS = ("docker", "podman", "nerdctl", "nvidia-docker")
_SWITCHES = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|rmi|init|privileged|read-only|publish-all|no-healthcheck|oom-kill-disable"
    r"|sig-proxy|quiet|replace|no-hosts|env-host|http-proxy|read-only-tmpfs|tls-verify|use-api-socket|passwd)"
)
_LONG = {"-e": "--env", "-v": "--volume", "-p": "--publish", "-w": "--workdir", "--net": "--network", "-l": "--label"}
_OURS = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|name|restart|replace|pull|label|expose|publish-all|cidfile|no-healthcheck"
    r"|(health|log|stop)-.*|sdnotify|cgroups)"
)
_NOT_A_SERVER = re.compile("router|proxy|exporter|bench|webui|dashboard|gateway")


@dataclass
class _Run:
    folder: str
    variables: dict[str, str] = field(default_factory=dict)
    from_files: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)
    mounts: dict[str, str] = field(default_factory=dict)
    ours: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def engine_of(image: str) -> str:
    return "" if _NOT_A_SERVER.search(image) else next((name for name in ENGINES if name in image.lower()), "")


def _verb_at(command: Command, *verbs: str) -> int:
    """Return where the verb stands, after any options of the client. Zero if it is another command."""
    if command.program not in _CLIENTS:
        return 0
    for at, word in enumerate(command.words[1:], 1):
        if word in verbs:
            return at
        if not (word.startswith("-") or command.words[at - 1].startswith("-") or word == "container"):
            break
    return 0


def is_run(command: Command) -> bool:
    return bool(_verb_at(command, "run", "create"))


def _options(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Take them off the front of the words."""
    while words and (words[0].startswith("-") or (words[1:] and deferred.is_unset(words[0]) and _is_hole(words))):
        word = words.pop(0)
        # Short options may be joined, as in -p8000:8000 or -itp 8000:8000.
        if re.match(r"-[a-z][^=]", word) and not _SWITCHES.fullmatch(word):
            word = re.sub(r"^-[dit]*(.)(.*)", lambda found: f"-{found[1]}={found[2]}".rstrip("="), word)
        option, equals, value = word.partition("=")
        takes_next = words and not equals and re.match("-(?!-$)", option) and not _SWITCHES.fullmatch(option)
        yield _LONG.get(option, option), words.pop(0) if takes_next else value if equals else None


def _is_hole(words: list[str]) -> bool:
    """Return whether an unset variable stands for more options, and not for the image."""
    return "IMAGE" not in deferred.unset_in(words[0])[0].upper()


def exec_as_run(command: Command, others: list[Command]) -> Command:
    """`docker exec NAME …` as one command with the `docker run` that made NAME. Any other command as it is."""

    def bare(wrapped: Command) -> Command:
        return replace(wrapped, words=wrapped.words[wrapped.program in ("sudo", "exec") :])

    if not (at := _verb_at(bare(command), "exec")):
        return command
    inner = list(bare(command).words[at + 1 :])
    own = [f"{option}={value}" for option, value in _options(inner) if value]
    for run in filter(is_run, map(bare, others)):
        rest = list(run.words[_verb_at(run, "run", "create") + 1 :])
        if inner and dict(_options(rest)).get("--name") == inner[0] and rest:
            made = run.words[: len(run.words) - len(rest)]
            return replace(command, words=(*made, *own, "--entrypoint=", rest[0], *inner[1:]))
    return command


def enter(command: Command) -> tuple[Command, bool]:
    """Return the command as the container gets it, and whether it names its own entrypoint."""
    at = _verb_at(command, "run", "create")
    words, run = list(command.words[at + 1 :]), _Run(command.folder)
    options = list(_options(words))
    for option, value in options:
        _take(run, option, value, command)
    if not words:
        return Command(), False
    command = command.listing(run.ours, "the launcher runs, names and watches the container")
    client = [word for word in command.words[:at] if word != "container"]
    if [command.program, *client[1:]] != ["docker"]:
        run.settings["LAUNCH_CONTAINER_CMD"] = deferred.joined(client)
    last = {option: value or "" for option, value in options}
    ports = tuple(value for option, value in options if option == "--publish" and value)
    image = Image(words[0], with_last_mounts(run.kept), ports, run.mounts, last.get("--network") == "host")
    inside = replace(
        command.noting(*run.notes).setting(**run.settings),
        words=(*filter(None, [last.get("--entrypoint")]), *words[1:]),
        variables=run.from_files | run.variables,
        folder=last.get("--workdir", "/"),
        name=command.name or last.get("--name", ""),
        environment="",
        prefix=(),
        image=image,
    )
    return inside, bool(last.get("--entrypoint"))


def _take(run: _Run, option: str, value: str | None, command: Command) -> None:
    text = value or ""
    if option == "--env":
        run.variables |= _variables([text], command)
    elif option == "--env-file":
        if (content := command.read(text)) is None:
            run.notes.append(f"the variables in {text}: there is no such file here. Import it too")
        lines = (line.lstrip() for line in (content or "").splitlines())
        run.from_files |= _variables([line for line in lines if line and not line.startswith("#")], command)
    elif option == "--volume":
        outer, colon, rest = text.partition(":")
        outer = re.sub("^~", deferred.reference("HOME"), outer)
        outer = deferred.absolute(run.folder, outer) if outer.startswith((".", "/")) else outer
        if outer.startswith("/") or deferred.shown(outer).startswith("$"):
            run.mounts[rest.partition(":")[0] or outer] = outer
        run.kept += ["-v", outer + colon + rest]
    elif option == "--gpus" or (option == "--device" and text.startswith("nvidia.com/gpu=")):
        _take_gpus(run, text.removeprefix("nvidia.com/gpu="), is_device=option == "--device")
    elif option == "--cpuset-cpus":
        run.settings["LAUNCH_CPUS"] = text
    elif option == "--network" and text != "host":
        run.notes.append(f"the network {text}: the container uses the host's, so its neighbours need that address")
    elif _OURS.fullmatch(option):
        run.ours.append(option)
    elif not option.startswith("-"):
        run.notes.append(f"the options in {option}, which is not set: add them to LAUNCH_CONTAINER_ARGS")
    elif option not in ("--publish", "--entrypoint", "--network", "--"):
        words = [option] if value is None else [option, value]
        run.kept += ["=".join(words)] if _SWITCHES.fullmatch(option) else words
        if option == "--mount":
            fields = dict(item.partition("=")[::2] for item in text.split(","))
            run.mounts[fields.get("target") or fields.get("dst", "/-")] = fields.get("source") or fields.get("src", "")


def _variables(items: list[str], command: Command) -> dict[str, str]:
    """A name alone takes the client's own value."""
    return {name: command.value_of(name) if value is None else value for name, value in pairs(items).items()}


def _take_gpus(run: _Run, text: str, is_device: bool) -> None:
    request = ",".join(next(csv.reader([text.strip("'")]), []))
    named = re.search(r"device=([^=]*?)(,\w+=|$)", request)
    if is_device and text != "all":
        run.settings["LAUNCH_GPUS"] = ",".join(filter(None, (run.settings.get("LAUNCH_GPUS"), text)))
    elif named and named[1] != "all":
        run.settings["LAUNCH_GPUS"] = named[1]
    else:
        run.notes.append(f"--gpus {text}: as many are chosen as the parallel sizes need. LAUNCH_GPUS names them")
