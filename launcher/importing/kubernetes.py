"""Kubernetes workloads. Each container becomes the `docker run` that it stands for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.importing import deferred
from launcher.importing.command import Command
from launcher.importing.documents import at, listed, mapping, mappings_in, text_of
from launcher.storage import Json

_READ = ("name", "image", "command", "args", "env", "envFrom", "volumeMounts", "workingDir", "ports", "volumes")
_RANKS = re.compile(r"--(nnodes|node[-_]rank|data[-_]parallel[-_]start[-_]rank)|ray start|leaderWorkerTemplate")
_OF_THE_HOST = {"hostIPC": "--ipc=host", "hostNetwork": "--network=host"}
_SECRET = "put it in a file that only you can read, and LAUNCH_USE that"


def commands(documents: list[Any], origin: Command) -> list[Command]:
    objects = [item for document in documents for item in listed(at(document, "items") or document)]
    config_maps = [item for item in objects if at(item, "kind") == "ConfigMap"]
    maps = {text_of(at(item, "metadata", "name")): mapping(at(item, "data")) for item in config_maps}
    found = []
    for item in objects:
        name = text_of(at(item, "metadata", "name"))
        others = (other for other in objects if other is not item and at(other, "kind") != "ConfigMap")
        titles = (f"the {at(other, 'kind')} {at(other, 'metadata', 'name')}" for other in others)
        start = origin.listing(titles, "no part of the engine's container")
        replicas = text_of(at(item, "spec", "replicas")) or "1"
        pods = text_of(at(item, "spec", "leaderWorkerTemplate", "size")) or replicas
        if _RANKS.search(text_of(item)) and re.fullmatch(r"[2-9]|[1-9]\d\d?", pods):
            start = start.setting(LAUNCH_NODES=" ".join(["CHANGE_ME"] * int(pods)))
            start = start.noting(f"the {pods} pods, which are one engine's ranks: name their hosts in LAUNCH_NODES")
        elif replicas != "1":
            start = start.noting(f"replicas: for {replicas} copies, set LAUNCH_REPLICAS")
        pairs = [(pod, container) for pod in mappings_in(item) for container in listed(pod.get("containers"))]
        for pod, container in pairs:
            own = f"{name}/{at(container, 'name')}" if len(pairs) > 1 else name
            found.append(_run(pod, mapping(container), maps, replace(start, name=own)))
    return found


def _run(pod: Json, container: Json, maps: Json, origin: Command) -> Command:
    notes: list[str] = []
    # Of a StatefulSet's pods, the first is followed, since it has the engine's server.
    variables = {"HOSTNAME": f"{origin.name.partition('/')[0]}-0"} | _variables(container, maps, notes)
    entrypoint = [_expanded(word, variables) for word in listed(container.get("command"))]
    arguments = [_expanded(word, variables) for word in listed(container.get("args"))]
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options += [f"--entrypoint={word}" for word in entrypoint[:1]]
    options += [f"--workdir={folder}" for folder in listed(container.get("workingDir"))]
    options += [option for key, option in _OF_THE_HOST.items() if pod.get(key)]
    ports = [(at(port, "hostPort"), at(port, "containerPort")) for port in listed(container.get("ports"))]
    options += [f"--publish={outer or inner}:{inner}" for outer, inner in ports]
    options += [f"--gpus={count}" for count in listed(at(container, "resources", "limits", "nvidia.com/gpu"))]
    written: dict[str, str] = {}
    options += _mounts(pod, container, maps, notes, written)
    others = [key for key in (*container, *pod) if key not in (*_READ, "containers", *_OF_THE_HOST)]
    origin = origin.listing(others, "the launcher places and probes the engine itself")
    image = text_of(container.get("image")) or deferred.unknown("the cluster")
    words = ("docker", "run", *options, image, *entrypoint[1:], *arguments)
    helpers = frozenset(re.findall(r"\$\((\w+)\)", text_of(container)))
    return replace(origin, words=words, written=written, helpers=helpers).noting(*notes)


def _expanded(word: Any, variables: dict[str, str]) -> str:
    """A `$(NAME)` that names no variable stays, since it may be a shell's."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda hit: variables.get(hit[1], hit[0]) if hit[1] else "$", text_of(word))


def _variables(container: Json, maps: Json, notes: list[str]) -> dict[str, str]:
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
        elif re.search("pod-index|worker-index", text_of(source)):
            variables[name] = "0"
        elif source:
            variables[name] = deferred.unknown(f"the cluster's {', '.join(source)}")
        else:
            variables[name] = _expanded(at(entry, "value"), variables)
    return variables


def _mounts(pod: Json, container: Json, maps: Json, notes: list[str], written: dict[str, str]) -> Iterator[str]:
    volumes = {text_of(at(volume, "name")): volume for volume in listed(pod.get("volumes"))}
    for mount in listed(container.get("volumeMounts")):
        name, inner, part = (text_of(at(mount, key)) for key in ("name", "mountPath", "subPath"))
        volume = volumes.get(name)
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
