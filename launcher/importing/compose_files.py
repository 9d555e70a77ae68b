"""Compose files. Each service becomes the `docker run` that it stands for."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config import yaml_text
from launcher.config.expansion import split_words
from launcher.errors import ConfigError
from launcher.importing import deferred, env_files
from launcher.importing.command import Command
from launcher.importing.documents import at, listed, mapping, pairs, text_of
from launcher.storage import Json

_MOST_EXTENSIONS = 16
_USUAL_NAME = re.compile(r"(docker-)?compose\.ya?ml")  # Only beside these does Compose look for an override.
_TMPFS = "<tmpfs>"  # This stands for the source of a mount that has none.
_SAME_NAME = "ipc pid user shm_size cap_add cap_drop security_opt group_add tmpfs dns hostname runtime platform cpus"
_OPTIONS = {name: "--" + name.replace("_", "-") for name in _SAME_NAME.split()} | {
    "devices": "--device", "working_dir": "--workdir", "mem_limit": "--memory", "memswap_limit": "--memory-swap",
    "cpuset": "--cpuset-cpus", "network_mode": "--network", "extra_hosts": "--add-host", "userns_mode": "--userns",
    "sysctls": "--sysctl", "device_cgroup_rules": "--device-cgroup-rule", "volumes": "--volume", "ports": "--publish",
}  # fmt: skip
_SWITCHES = ("privileged", "init", "read_only")
_READ_APART = ("image", "entrypoint", "command", "environment", "env_file", "ulimits", "deploy", "gpus", "extends")
_ADVICE = {
    "build": "build the image yourself, and name it in LAUNCH_IMAGE",
    "depends_on": "start those yourself, or as SERVICE_<NAME>_CMD",
    "networks": "the container uses the host's network, so its neighbours need the host's address",
    "secrets": "put them in a file that only you can read, and LAUNCH_USE that",
    "configs": "mount those files with LAUNCH_CONTAINER_ARGS",
}


def commands(document: Any, name: str, origin: Command) -> list[Command]:
    """The origin's variables take the place of the .env beside the file, as with Compose's --env-file."""
    place = {"PWD": origin.folder}
    variables = place | dict(origin.variables or env_files.plain_values(origin.read(".env") or "", place))
    origin = replace(origin, variables=variables, assigned=variables)
    project = _resolved(document, origin)
    overrides = [f"{Path(name).stem}.override.{suffix}" for suffix in ("yml", "yaml") if _USUAL_NAME.fullmatch(name)]
    if override := next((file for file in overrides if origin.read(file) is not None), ""):
        project = _merged(project, _resolved(_load(override, origin), origin))
    if project.get("include"):
        origin = origin.noting("include: for what those files add, import the output of `docker compose config`")
    prefix = re.sub(r"[^\w-]", "", text_of(project.get("name")) or Path(origin.folder).name).lower()
    volumes = {
        name: text_of(at(volume, "name")) or (name if at(volume, "external") else f"{prefix}_{name}")
        for name, volume in mapping(project.get("volumes")).items()
    }
    return [_run(name, service, origin, volumes) for name, service in project["services"].items()]


def _load(file: str, origin: Command) -> Any:
    return yaml_text.load(origin.read(file) or "", file)[0]


def _resolved(document: Any, origin: Command) -> Json:
    """Return the document with its variables filled in, and each service with what it extends."""

    def extended(name: str, document: Any, folder: str, depth: int) -> Json:
        if depth > _MOST_EXTENSIONS or name not in mapping(at(document, "services")):
            raise ConfigError(f"The service {name} is to be extended, but is missing or extends itself.")
        service = _located(mapping(_filled(at(document, "services", name), origin.variables)), folder)
        if not (parent := service.get("extends")):
            return service
        if file := text_of(at(parent, "file")):
            file = deferred.absolute(folder, file)
            document, folder = _load(file, origin), os.path.dirname(file)
        base = extended(text_of(at(parent, "service") or parent), document, folder, depth + 1)
        return mapping(_merged(base, service))

    services = {name: extended(name, document, origin.folder, 0) for name in mapping(at(document, "services"))}
    rest = {key: _filled(value, origin.variables) for key, value in mapping(document).items() if key != "services"}
    return rest | {"services": services}


def _located(service: Json, folder: str) -> Json:
    """A relative path starts from the file that it is written in."""
    files = [deferred.absolute(folder, text_of(at(one, "path") or one)) for one in listed(service.get("env_file"))]
    volumes = map(_short_form, listed(service.get("volumes")))
    return service | {"env_file": files, "volumes": [f"{folder}/{one}" if one[:1] == "." else one for one in volumes]}


def _merged(base: Any, own: Any, key: str = "") -> Any:
    """Merge as Compose does. Of two mounts for one target, the last counts later on."""
    if key in ("environment", "sysctls"):
        return pairs(base) | pairs(own)
    if isinstance(base, dict) and isinstance(own, dict):
        return base | {name: _merged(base[name], item, name) if name in base else item for name, item in own.items()}
    if key in ("command", "entrypoint"):
        return own
    if isinstance(base, list) or isinstance(own, list):
        return [item for item in listed(base) if item not in listed(own)] + listed(own)
    return base if own is None else own


def _filled(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    return env_files.interpolate(value, variables) if isinstance(value, str) else value


def _words(value: Any) -> list[str]:
    return [text_of(word) for word in value] if isinstance(value, list) else split_words(text_of(value))


def _run(name: str, service: Json, origin: Command, volumes: Mapping[str, str]) -> Command:
    notes, from_files = [], dict[str, str]()
    for path in service["env_file"]:
        if (text := origin.read(path)) is None:
            notes.append(f"the variables in {path}: there is no such file here. Import it too")
        from_files |= env_files.plain_values(text or "", {**from_files, **origin.variables})
    environment = {**from_files, **pairs(service.get("environment"))}
    options = [f"--env={key}" if value is None else f"--env={key}={value}" for key, value in environment.items()]
    options += [*_options(service, volumes), *_resources(service)]
    others = [key for key in service if key not in (*_OPTIONS, *_SWITCHES, *_READ_APART) and not key.startswith("x-")]
    others += [f"deploy.{key}" for key in mapping(service.get("deploy")) if key not in ("resources", "replicas")]
    notes += [f"{key}: {_ADVICE[key]}" for key in others if key in _ADVICE]
    ours = [key for key in others if key not in _ADVICE]
    origin = origin.listing(ours, "the launcher runs and watches the container. For more, LAUNCH_CONTAINER_ARGS")
    if (replicas := text_of(at(service, "deploy", "replicas"))) not in ("", "1"):
        notes.append(f"deploy.replicas: for {replicas} copies, set LAUNCH_REPLICAS")
    try:
        entrypoint, command = _words(service.get("entrypoint")), _words(service.get("command"))
    except ValueError:
        raise ConfigError(f"The command of the service {name} has a quote that is never closed.") from None
    options += [f"--entrypoint={word}" for word in entrypoint[:1]]
    image = text_of(service.get("image")) or deferred.unknown(f"the build of {name}")
    words = ("docker", "run", *options, image, *entrypoint[1:], *command)
    return replace(origin, words=words, name=name).noting(*notes)


def _options(service: Json, volumes: Mapping[str, str]) -> Iterator[str]:
    yield from ("--" + key.replace("_", "-") for key in _SWITCHES if service.get(key) in (True, "true"))
    for key, value in service.items():
        if key in ("sysctls", "extra_hosts") and isinstance(value, dict):
            value = [f"{name}{'=' if key == 'sysctls' else ':'}{item}" for name, item in value.items()]
        for item in listed(value) if key in _OPTIONS else []:
            source, colon, rest = (text := _short_form(item)).partition(":")
            if key == "volumes" and source == _TMPFS:
                yield f"--tmpfs={rest}"
            else:
                yield f"{_OPTIONS[key]}={volumes.get(source, source) + colon + rest if key == 'volumes' else text}"
    for name, limit in mapping(service.get("ulimits")).items():
        amount = f"{at(limit, 'soft')}:{at(limit, 'hard')}" if isinstance(limit, dict) else text_of(limit)
        yield f"--ulimit={name}={amount}"


def _short_form(item: Any) -> str:
    if not isinstance(item, dict):
        return text_of(item)
    parts = [text_of(item.get(key)) for key in ("host_ip", "published", "source", "target")]
    parts[0] = _TMPFS if item.get("type") == "tmpfs" else parts[0]
    return ":".join(filter(None, [*parts, "ro" if item.get("read_only") else ""]))


def _resources(service: Json) -> Iterator[str]:
    resources = at(service, "deploy", "resources")
    for device in (*listed(at(resources, "reservations", "devices")), *listed(service.get("gpus"))):
        named = ",".join(map(text_of, listed(at(device, "device_ids")))).replace("nvidia.com/gpu=", "")
        yield f"--gpus=device={named}" if named else f"--gpus={text_of(at(device, 'count')) or 'all'}"
    for key in ("memory", "cpus"):
        if limit := at(resources, "limits", key):
            yield f"--{key}={limit}"
