"""Kubernetes workloads. Each container becomes the `docker run` that it stands for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.importing import deferred
from launcher.importing.command import Command
from launcher.importing.documents import at, listed, mapping, mappings_in, text_of

_READ = ("name", "image", "command", "args", "env", "envFrom", "volumeMounts", "workingDir", "ports", "volumes")
_SECRET = "put it in a file that only you can read, and LAUNCH_USE that"


def commands(documents: list[Any], origin: Command) -> list[Command]:
    objects = [item for document in documents for item in listed(at(document, "items") or document)]
    maps = {
        text_of(at(item, "metadata", "name")): mapping(at(item, "data"))
        for item in objects
        if at(item, "kind") == "ConfigMap"
    }
    found = []
    for item in objects:
        name = text_of(at(item, "metadata", "name"))
        notes = [
            f"the {at(other, 'kind')} {at(other, 'metadata', 'name')}: it is no part of the engine's container"
            for other in objects
            if other is not item and at(other, "kind") != "ConfigMap"
        ]
        if (replicas := text_of(at(item, "spec", "replicas"))) not in ("", "1"):
            notes.append(f"replicas: for {replicas} copies, set LAUNCH_REPLICAS")
        pairs = [(pod, container) for pod in mappings_in(item) for container in listed(pod.get("containers"))]
        for pod, container in pairs:
            own = f"{name}/{at(container, 'name')}" if len(pairs) > 1 else name
            found.append(_run(pod, mapping(container), maps, replace(origin, name=own).noting(*notes)))
    return found


def _run(pod: dict[str, Any], container: dict[str, Any], maps: dict[str, dict[str, Any]], origin: Command) -> Command:
    notes: list[str] = []
    variables = _variables(container, maps, notes)
    entrypoint, arguments = (
        [_expanded(word, variables) for word in listed(container.get(key))] for key in ("command", "args")
    )
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options += [f"--entrypoint={word}" for word in entrypoint[:1]]
    options += [f"--workdir={folder}" for folder in listed(container.get("workingDir"))]
    options += [
        option for key, option in (("hostIPC", "--ipc=host"), ("hostNetwork", "--network=host")) if pod.get(key)
    ]
    options += [
        f"--publish={at(port, 'hostPort') or at(port, 'containerPort')}:{at(port, 'containerPort')}"
        for port in listed(container.get("ports"))
    ]
    options += [f"--gpus={count}" for count in listed(at(container, "resources", "limits", "nvidia.com/gpu"))]
    written: dict[str, str] = {}
    options += _mounts(pod, container, maps, notes, written)
    others = [key for key in (*container, *pod) if key not in (*_READ, "containers", "hostIPC", "hostNetwork")]
    if others:
        notes.append(f"{', '.join(dict.fromkeys(others))}: the launcher places and probes the engine itself")
    image = text_of(container.get("image")) or deferred.unknown("the cluster")
    words = ("docker", "run", *options, image, *entrypoint[1:], *arguments)
    return replace(
        origin, words=words, written=written, helpers=frozenset(re.findall(r"\$\((\w+)\)", text_of(container)))
    ).noting(*notes)


def _expanded(word: Any, variables: dict[str, str]) -> str:
    """A `$(NAME)` that names no variable stays, since it may be a shell's."""
    return re.sub(
        r"\$\$(?=\()|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text_of(word)
    )


def _variables(container: dict[str, Any], maps: dict[str, dict[str, Any]], notes: list[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for source in listed(container.get("envFrom")):
        if (name := text_of(at(source, "configMapRef", "name"))) in maps:
            variables |= {text_of(at(source, "prefix")) + key: text_of(value) for key, value in maps[name].items()}
        elif name:
            notes.append(f"the ConfigMap {name}: it is not in this file. Add it, and import again")
        else:
            notes.append(f"the Secret {at(source, 'secretRef', 'name')}: {_SECRET}")
    for entry in listed(container.get("env")):
        name, source = text_of(at(entry, "name")), mapping(at(entry, "valueFrom"))
        owner, key = (text_of(at(source, "configMapKeyRef", part)) for part in ("name", "key"))
        if key in maps.get(owner, {}):
            variables[name] = text_of(maps[owner][key])
        elif source:
            variables[name] = deferred.unknown(f"the cluster's {', '.join(source)}")
        else:
            variables[name] = _expanded(at(entry, "value"), variables)
    return variables


def _mounts(
    pod: dict[str, Any],
    container: dict[str, Any],
    maps: dict[str, dict[str, Any]],
    notes: list[str],
    written: dict[str, str],
) -> Iterator[str]:
    volumes = {text_of(at(volume, "name")): volume for volume in listed(pod.get("volumes"))}
    for mount in listed(container.get("volumeMounts")):
        volume, inner, part = (
            volumes.get(text_of(at(mount, "name"))),
            text_of(at(mount, "mountPath")),
            text_of(at(mount, "subPath")),
        )
        if outer := text_of(at(volume, "hostPath", "path")):
            yield f"--volume={'/'.join(filter(None, (outer, part)))}:{inner}{':ro' if at(mount, 'readOnly') else ''}"
        elif inner == "/dev/shm":
            size = re.fullmatch(r"(\d+)([MG])i?", text_of(at(volume, "emptyDir", "sizeLimit")))
            yield f"--shm-size={size[1]}{size[2].lower()}" if size else "--ipc=host"
        else:
            notes.append(f"the cluster's volume at {inner}: mount a folder there with LAUNCH_CONTAINER_ARGS")
            for key, text in maps.get(text_of(at(volume, "configMap", "name")), {}).items():
                if part in ("", key):
                    written[inner if part else f"{inner.rstrip('/')}/{key}"] = text_of(text)
