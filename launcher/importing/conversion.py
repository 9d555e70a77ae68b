"""From a Server to a config's keys."""

import os
import re
from collections.abc import Iterator

from launcher.config import yaml_text
from launcher.engines.catalogue import key_of
from launcher.engines.flags import Flags
from launcher.engines.registry import ENGINES, INTERNAL_PORT_VARIABLES
from launcher.host import ports
from launcher.importing import deferred, documents, keys
from launcher.importing.command import Command, Image, Server
from launcher.importing.imported import Imported
from launcher.plan import synonyms
from launcher.plan.model import TUNING
from launcher.plan.variables import contributes

_GPU_LISTS = ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_ONLY_LOCAL = "The original listened on every address, and this listens on 127.0.0.1. For more, set HOST and API_KEY."


def convert(server: Server) -> Imported:
    command, result = server.command, Imported.begin(server.engine)
    result.hide({**command.assigned, **command.variables})
    if command.image:
        result.set("LAUNCH_IMAGE", command.image.name)
    if command.image or server.program != (server.engine,):  # The site's command is not in the image.
        result.set("LAUNCH_ENGINE_CMD", deferred.joined(server.program))
    if server.arguments is None:
        result.remarks.append("The image makes its own command, which is not known here. This is a guess at it.")
        keys.add_keys(result, command.variables, command.variables)
    else:
        _add_arguments(result, server.arguments, command)
        _add_variables(result, server)
    for key, value in command.settings.items():
        if key not in result.keys:
            result.set(key, value)
    _account_for_nodes(result)
    if command.image:
        _add_container(result, command.image, server.engine)
    elif ENGINES[server.engine].listens_everywhere and "HOST" not in result.keys:
        result.remarks.append(_ONLY_LOCAL)
    result.left_out += command.notes
    return result


def _add_arguments(result: Imported, arguments: tuple[str, ...], command: Command) -> None:
    words = [_located(result.as_meant(word), command) for word in arguments]
    path = Flags.parse(words).value("config")
    text = command.read(path) if path else None
    if text is not None:  # The file comes first, since the command line outranks it.
        documents.add_flags(result, yaml_text.load(text, path)[0], path)
        result.remarks.append(f"What {path} sets is now in the config.")
    if words and re.match(r"\s*[^\s-]", words[0]):
        result.set("MODEL", words.pop(0))
    result.add_arguments(words)
    if text is not None:
        result.keys.pop("CONFIG", None)


def _account_for_nodes(result: Imported) -> None:
    """The launcher gives each of its nodes a rank. Without them, the config is that of one rank."""
    if "LAUNCH_NODES" in result.keys:
        for flag in ENGINES[result.catalogue.engine].rank_flags:
            result.keys.pop(key_of(flag), None)
    elif (nodes := result.keys.get("NNODES", "1")) != "1":
        result.remarks.append(f"This is one node of {nodes}. To start all, replace the rank's keys by LAUNCH_NODES.")


def _located(word: str, command: Command) -> str:
    """The launcher's programs run in its root, so a relative path would lead elsewhere."""
    name, equals, path = word.rpartition("=") if re.match(r"[\w-]+=[^=]*$", word) else ("", "", word)
    is_there = re.fullmatch(r"[\w.][\w./ -]*[./][\w./ -]*", path) and os.path.exists(command.locate(path))
    is_path = not command.image and (is_there or path.startswith(("./", "../")))
    return name + equals + deferred.absolute(command.folder, path) if is_path else word


def _add_variables(result: Imported, server: Server) -> None:
    command, filled_in = server.command, []
    line = "\0".join((*server.program, *(server.arguments or ())))
    for name, value in command.variables.items():
        meant = None if name in result.catalogue.variables else synonyms.meaning(name, result.catalogue)
        is_known = synonyms.is_read(name, result.catalogue) and not (meant and meant.is_certain)
        is_inherited = name.startswith(TUNING) or not command.image
        setting = "PORT" if name in INTERNAL_PORT_VARIABLES else meant.key if meant and not is_known else ""
        if value == result.keys.get(setting) and name not in _GPU_LISTS:
            filled_in.append(name)
        elif result.is_secret(name, value):
            result.add_variable(name, value)
        elif name in command.helpers and not is_known and (meant or value in line):
            filled_in.append(name)
        elif name in ("CONDA_ROOT", "HOSTNAME") or (value == deferred.reference(name) and is_inherited):
            continue  # The first two only stand in for the original's machine, and the last is inherited here too.
        elif command.image and deferred.refers_to(value, name) and (name == "PATH" or not deferred.is_unset(value)):
            result.left_out.append(f"{name}: it builds on a value that only the image knows. Write the whole value")
        elif command.image and name in _GPU_LISTS:
            continue
        else:
            result.add_variable(name, value)
            if not is_known and (advice := result.hint(meant, value)):
                result.remarks.append(f"The engine does not read the variable {name}.{advice}")
    if command.image and (gpus := _gpus(command)):
        result.set("LAUNCH_GPUS", gpus)
    if removed := [name for name in command.removed if contributes(name) and name not in command.variables]:
        result.set("LAUNCH_UNSET", " ".join(dict.fromkeys(removed)))
    if filled_in:
        result.left_out.append(f"{', '.join(filled_in)}: only there to fill in the command, which now has the value")


def _gpus(command: Command) -> str:
    """CUDA's list counts within the GPUs that the container was given."""
    given, chosen = (command.variables.get(name, "").replace("all", "") for name in _GPU_LISTS)
    devices = dict(enumerate((command.settings.get("LAUNCH_GPUS") or given).split(",")))
    if not chosen or deferred.is_unset(chosen):
        return ",".join(devices.values())
    return ",".join(devices.get(int(gpu)) or gpu if gpu.isdecimal() else gpu for gpu in chosen.split(","))


def _add_container(result: Imported, image: Image, engine: str) -> None:
    for option in _whole_options(image.options):
        if unset := deferred.unset_in(" ".join(option)):
            result.left_out.append(f"{' '.join(option)}: ${unset[0]} is not set. Add it to LAUNCH_CONTAINER_ARGS")
        else:
            result.append("LAUNCH_CONTAINER_ARGS", deferred.joined(option))
    inner = result.keys.get("PORT", str(ENGINES[engine].default_port))
    published = [re.sub(r"/tcp$", "", text).rsplit(":", 2) for text in image.ports]
    *address, outer, _ = ["", *next((parts for parts in published if parts[-1] == inner), [inner])]
    if outer and not image.on_host_network:
        result.set("PORT", outer)
    result.left_out += [
        f"the port {':'.join(parts)}: the engine listens on {inner}, and the container shares the host's ports"
        for parts in published
        if parts[-1] != inner
    ]
    if address[1:] and not image.on_host_network:  # No port mapping guards the engine any more.
        result.set("HOST", address[1].strip("[]"))
    elif ENGINES[engine].listens_everywhere and "HOST" not in result.keys and (outer or image.on_host_network):
        result.remarks.append(_ONLY_LOCAL)
    elif not outer and not image.on_host_network and result.keys.get("HOST") in ports.WILDCARDS:
        result.remarks.append("The original published no port, but HOST opens this one to every network of the host.")


def _whole_options(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    starts = [at for at, word in enumerate(words) if re.match("--?[a-z]", word)]
    return (words[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False))
