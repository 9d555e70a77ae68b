"""Loose keys, as an env file holds them, each turned into a setting or accounted for."""

import re
from collections.abc import Iterable, Mapping

from launcher import units
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import DEFAULT, ENGINES
from launcher.importing import deferred, matching, wrappers
from launcher.importing.imported import Imported
from launcher.plan import synonyms
from launcher.plan.synonyms import DEPTH, Meaning

_Keys = Mapping[str, str]
_LISTS = ("EXTRA_ARGS", "LAUNCH_CONTAINER_ARGS")  # Several keys may add to one, and a secret spoils only its own item.
_METHOD = "SPECULATIVE_CONFIG__METHOD"
_VARIABLE_OPTION = re.compile(r"""(?:^|\s)(?:-e|--env)[ =](\w+)=([^\s'"$]*)(?!\S)""")


def choose_engine(values: _Keys, text: str, given: str) -> Imported:
    """Begin with the engine that is given or named. Otherwise guess from the keys, and say so."""
    named = [engine for engine in ENGINES if engine in text.lower()]
    if (given := given or values.get("LAUNCH_ENGINE", "").lower()) in ENGINES:
        return Imported.begin(given)

    def signs(engine: str) -> int:
        flags = Catalogue(engine).keys.keys() - synonyms.COMMON.keys()
        return sum(name in flags for name in values) + 2 * text.lower().count(engine)

    result = Imported.begin(engine := max(ENGINES, key=signs))
    if named != [engine] and not _old_keys(values):
        result.note_guessed_engine()
    return result


def _old_keys(names: Iterable[str]) -> list[str]:
    return [name for name in names if name in (*synonyms.OLD_VARIABLE_LISTS, *synonyms.OLD_RENAMED, "LABEL")]


def add_keys(result: Imported, changed: _Keys, everything: _Keys, helpers: frozenset[str] = frozenset()) -> None:
    """`everything` also holds the base file's. `helpers` went into other values."""
    if old := _old_keys(changed):
        result.builds_on = "A"
        result.remarks.append(f"Going by {old[0]}, this is a file of the DSpark deployment. So it builds on config A.")
    names = [name for name in changed if name != "PROD_KV_BYTES" or not changed.get("KV_BYTES_OVERRIDE")]
    meant, claims = matching.match({name: changed[name] for name in names}, result.catalogue)

    def turn(name: str) -> tuple[bool, ...]:
        """The image tells which flags there are. Extra arguments win, and of those an experiment's own."""
        key = found.key if (found := meant[name]) else ""
        return key != "LAUNCH_IMAGE", key == "EXTRA_ARGS", name.startswith("EXP_")

    for name in sorted(names, key=turn):
        try:
            if not _add_old(result, name, changed[name], everything):
                _add(result, name, changed[name], meant[name], claims, name in helpers)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    _complete_speculation(result, claims.get(DEPTH, DEPTH), everything)


def _add_old(result: Imported, name: str, value: str, everything: _Keys) -> bool:
    """Return whether it is a key of the DSpark deployment's bash files."""
    key = synonyms.OLD_RENAMED.get(name, "")
    if name in synonyms.OLD_VARIABLE_LISTS:
        for word in value.split():
            variable, has_value, content = word.partition("=")
            if has_value:
                result.add_variable(variable, content)
            elif word != "-e":
                result.left_out.append(f"{word} in {name} is not KEY=VALUE. Give the file that sets it as --base")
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


def _add(result: Imported, name: str, value: str, meant: Meaning | None, claims: _Keys, is_helper: bool) -> None:
    key, bare = meant.key if meant and meant.is_certain else "", name.removeprefix(DEFAULT.variable_prefix)
    is_read, as_variable = synonyms.is_read(name, result.catalogue), f"If it is a variable, write ENV_{name}"
    has_the_say = claims.get(key, name) == name or key in _LISTS
    if key not in _LISTS and result.is_secret(name, value):
        result.set("API_KEY" if key == "API_KEY" or name == DEFAULT.api_key_variable else name, value)
    elif key == name and has_the_say:
        _set(result, key, value)
    elif meant and not value:
        result.left_out.append(f"{name}: it is empty")
    elif key and has_the_say and (deferred.shown(value) != value or synonyms.fits(key, value, result.catalogue)):
        _set(result, key, value)
        result.remarks.append(f"{name} was taken as {'flags' if key == 'EXTRA_ARGS' else key}.")
    elif is_helper and not is_read:
        result.left_out.append(f"{name}: a helper of the file, filled in where it is used")
    elif key and has_the_say:
        result.left_out.append(f"{name}: its value does not fit {key}")
    elif key:
        other = "; if clients ask for this name, set SERVED_MODEL_NAME" if key == "MODEL" else ""
        result.left_out.append(f"{name}: {claims[key]} sets {key} too, and was preferred{other}")
    elif bare in result.catalogue.removed and name not in result.catalogue.variables:
        result.add_removed(bare, name, bare, value)
    elif meant:
        advice = "" if meant.key in claims else result.hint(meant, value)
        result.left_out.append(f"{name}: nothing reads it.{advice} {as_variable}")
    elif (result.builds_on or not name.isupper()) and not is_read:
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
    elif flag and flag.choices:
        result.set(key, next((choice for choice in flag.choices if choice.lower() == value.lower()), value))
    elif flag and flag.optional_value and value.lower() in ("0", "1", "false", "true"):
        result.set(key, "true" if units.boolean(value) else "")
    else:
        result.set(key, "auto" if (key, value) == ("LAUNCH_GPUS", "all") else value)


def _complete_speculation(result: Imported, name: str, everything: _Keys) -> None:
    """A depth alone is no speculative config. The method was in a script or a Compose file that is not read here."""
    keys = result.keys
    if name == DEPTH or DEPTH not in keys:
        return
    if keys[DEPTH] == "0":
        del keys[DEPTH]
        keys.pop(_METHOD, None)
        keys["SPECULATIVE_CONFIG"] = ""
    elif not result.builds_on and not {_METHOD, "SPECULATIVE_CONFIG", "SPECULATIVE_CONFIG__MODEL"} & keys.keys():
        if "dspark" in str(everything).lower() or "MTP" in name:
            keys[_METHOD] = "dspark" if "dspark" in str(everything).lower() else "mtp"
        guess = f"{keys[_METHOD]} is a guess" if _METHOD in keys else "set it"
        result.remarks.append(f"The file names no {_METHOD} for {name}: {guess}.")
