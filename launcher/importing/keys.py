"""Loose keys, as an env file holds them, each turned into a setting or accounted for."""

import os
import re
from collections.abc import Mapping

from launcher import units
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import DEFAULT, ENGINES
from launcher.host.gpu_choice import GpuRequest
from launcher.importing import deferred, matching, wrappers
from launcher.importing.imported import Imported
from launcher.plan import flag_values, synonyms

_LISTS = ("EXTRA_ARGS", "LAUNCH_CONTAINER_ARGS")  # Several keys may add to one, and a secret spoils only its own item.
_DEPTH = "SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS"
_METHOD = "SPECULATIVE_CONFIG__METHOD"
_VARIABLE_OPTION = re.compile(r"""(?:^|\s)(?:-e|--env)[ =](\w+)=([^\s'"$]*)(?!\S)""")


def engine_of(values: Mapping[str, str]) -> str:
    """Return the one that the file names, or else the one whose own keys it mostly has."""
    if (named := values.get("LAUNCH_ENGINE", "").lower()) in ENGINES:
        return named

    def signs(engine: str) -> int:
        flags = Catalogue(engine).keys.keys() - synonyms.COMMON.keys()
        images = [value for name, value in values.items() if "IMAGE" in name]
        return sum(name in flags or name.startswith(f"{engine.upper()}_") for name in values) + 2 * (
            engine in str(images)
        )

    return max(ENGINES, key=signs)


def add_keys(
    result: Imported, changed: Mapping[str, str], everything: Mapping[str, str], helpers: frozenset[str]
) -> None:
    """`everything` also holds the base file's. `helpers` went into other values."""
    if any(name in (*synonyms.OLD_VARIABLE_LISTS, *synonyms.OLD_RENAMED, "LABEL") for name in changed):
        result.builds_on = "A"
    names = [name for name in changed if name != "PROD_KV_BYTES" or not changed.get("KV_BYTES_OVERRIDE")]
    meant, claims = matching.match({name: changed[name] for name in names}, helpers, result.catalogue)
    for name in sorted(names, key=lambda name: name.startswith("EXP_")):  # An experiment's own values win.
        try:
            if not _add_old(result, name, changed[name], everything):
                _add(result, name, changed[name], meant[name], claims, name in helpers)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    _complete_speculation(result, claims.get(_DEPTH, _DEPTH), everything)


def _add_old(result: Imported, name: str, value: str, everything: Mapping[str, str]) -> bool:
    """Return whether it is a key of the DSpark deployment's bash files."""
    key = synonyms.OLD_RENAMED.get(name, "")
    if name in synonyms.OLD_VARIABLE_LISTS:
        for word in value.split():
            variable, has_value, content = word.partition("=")
            if has_value:
                result.add_variable(variable, content)
            elif word != "-e":
                result.left_out.append(
                    f"{word} in {name} is not KEY=VALUE. If the site file sets it, give that as --base"
                )
    elif name == "FAB_IF":
        for variable in synonyms.FABRIC_INTERFACES:
            result.set(variable, everything.get(variable, value))
    elif name == "LABEL":
        result.left_out.append(f"LABEL: save this as configs/{value}.env, or use --name {value}")
    elif key == "LAUNCH_NODES":
        result.set(key, " ".join(filter(None, map(everything.get, ("HEAD", "WORKER")))))
    elif key and (value or name == "SPEC_OVERRIDE"):
        _set(result, key, value)
    return bool(key) or name in synonyms.OLD_VARIABLE_LISTS or name in ("FAB_IF", "LABEL")


def _add(
    result: Imported, name: str, value: str, meant: synonyms.Meaning | None, claims: dict[str, str], is_helper: bool
) -> None:
    key, as_variable = meant.key if meant else name, f"If it is a variable, write ENV_{name}"
    if key not in _LISTS and result.is_secret(name, value):
        result.set(key if key == "API_KEY" or name == DEFAULT.api_key_variable else name, value)
    elif meant and key == name:
        _set(result, key, value)
    elif meant and not value:
        result.left_out.append(f"{name}: it is empty. Here it would be {key}")
    elif meant and meant.is_certain and (claims[key] == name or key in _LISTS):
        if _fits(result.catalogue, key, value):
            _set(result, key, value)
            result.remarks.append(f"{name} was taken as {key}.")
        else:
            result.left_out.append(f"{name}: it probably meant {key}, but its value does not fit that")
    elif is_helper and not synonyms.is_read(name, result.catalogue):
        result.left_out.append(f"{name}: a helper of the file, filled in where it is used")
    elif meant and meant.is_certain:
        other = "; if clients ask for this name, set SERVED_MODEL_NAME" if key == "MODEL" else ""
        result.left_out.append(f"{name}: it probably meant {key}, which {claims[key]} sets{other}")
    elif (
        bare := name.removeprefix(DEFAULT.variable_prefix)
    ) in result.catalogue.removed and name not in result.catalogue.variables:
        result.left_out.append(f"{name}: {result.why_gone(bare)}")
    elif meant:
        result.left_out.append(f"{name}: nothing reads it. It probably meant {key}. {as_variable}")
    elif (result.builds_on or not name.isupper()) and not synonyms.is_read(name, result.catalogue):
        result.left_out.append(f"{name}: a helper of the scripts, which never reached the engine. {as_variable}")
    else:
        result.add_variable(name, value)


def _set(result: Imported, key: str, value: str) -> None:
    flag = result.catalogue.keys.get(key, (None,))[0]
    if key == "EXTRA_ARGS":
        words = split_words(value)
        result.add_arguments(list(server[2]) if words and (server := wrappers.server_at(tuple(words))) else words)
    elif key == "LAUNCH_CONTAINER_ARGS":
        for variable, content in _VARIABLE_OPTION.findall(value):  # As keys, they are checked and secrets are seen.
            result.add_variable(variable, content)
        if rest := _VARIABLE_OPTION.sub("", value).strip():
            result.append(key, rest.replace("\\$", "$"))
    elif flag and flag.type == "bool" and value.startswith("--"):
        # The value may be the flag itself, as in EAGER=--enforce-eager.
        result.add_arguments(value.split())
    elif flag and flag.choices:
        result.set(key, next((choice for choice in flag.choices if choice.lower() == value.lower()), value))
    elif flag and flag.optional_value and value.lower() in ("0", "1", "false", "true"):
        result.set(key, "true" if units.boolean(value) else "")
    else:
        result.set(key, "auto" if (key, value) == ("LAUNCH_GPUS", "all") else value)


def _fits(catalogue: Catalogue, key: str, value: str) -> bool:
    flag = catalogue.keys.get(key, (None,))[0]
    try:
        if deferred.shown(value) != value or (flag and flag.type == "bool" and value.startswith("--")):
            return True
        if flag:
            flag_values.options_for(flag, value, value)
        elif key == "LAUNCH_GPUS" and value != "all":
            GpuRequest.parse(value, 1)
        elif key == _DEPTH:
            int(value)
    except ValueError:
        return False
    return key != "HOST" or os.sep not in value


def _complete_speculation(result: Imported, name: str, everything: Mapping[str, str]) -> None:
    """A depth alone is no speculative config. The method was in a script or a Compose file that is not read here."""
    keys = result.keys
    if name == _DEPTH or _DEPTH not in keys:
        return
    if keys[_DEPTH] == "0":
        del keys[_DEPTH]
        keys.pop(_METHOD, None)
        keys["SPECULATIVE_CONFIG"] = ""
    elif not result.builds_on and not {_METHOD, "SPECULATIVE_CONFIG", "SPECULATIVE_CONFIG__MODEL"} & keys.keys():
        if "dspark" in str(everything).lower() or "MTP" in name:
            keys[_METHOD] = "dspark" if "dspark" in str(everything).lower() else "mtp"
        guess = f"{keys[_METHOD]} is a guess" if _METHOD in keys else "set it"
        result.remarks.append(f"The file names no {_METHOD} for {name}: {guess}.")
