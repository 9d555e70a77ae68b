"""Which setting each key of a file stands for, judged with the file's other keys in view."""

import re
from collections import Counter
from collections.abc import Mapping

from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import ENGINES, INTERNAL_PORT_VARIABLES, VARIABLE_PREFIXES
from launcher.plan import options, synonyms
from launcher.plan.arguments import near_miss

_PASSED_AS_THEY_ARE = ("_", "FLAG_", "ENV_", "SWEEP_VARY_", "LAUNCH_NODE_")
_FEWEST_WITH_A_PREFIX = 3
_MOST_KEYS = 2000


def match(
    values: Mapping[str, str], helpers: frozenset[str], catalogue: Catalogue
) -> tuple[dict[str, synonyms.Meaning | None], dict[str, str]]:
    """Return each key's meaning, and for each setting the key that gets to set it."""
    if len(values) > _MOST_KEYS:
        raise ValueError(f"it sets more than the limit of {_MOST_KEYS:,} keys")
    project = _project_prefix(values, catalogue)
    meant = {name: _meaning(name, values, project, catalogue) for name in values}
    claims: dict[str, str] = {}
    for name in sorted(values, key=lambda name: _claim(name, values[name], meant[name])):
        if (found := meant[name]) and found.is_certain and values[name]:
            claims.setdefault(found.key, name)
    for name, found in meant.items():
        if found and name not in helpers and _is_settled(found, values[name], claims, meant, catalogue):
            meant[name] = synonyms.Meaning(found.key, True)
            claims.setdefault(found.key, name)
    return meant, claims


def _claim(name: str, value: str, found: synonyms.Meaning | None) -> tuple[bool, ...]:
    """Of two keys for one setting, the lower wins: our own spelling, and then what is no mere name or folder."""
    return (not found or found.key != name, name.endswith("_NAME") and "/" not in value, name.endswith("_DIR"))


def _is_settled(
    found: synonyms.Meaning,
    value: str,
    claims: dict[str, str],
    meant: dict[str, synonyms.Meaning | None],
    catalogue: Catalogue,
) -> bool:
    """Return whether the value or the rest of the file confirms a guess, as for the only key that could
    name the model.
    """
    if found.key == "EXTRA_ARGS":
        return value.startswith("--") and bool(catalogue.option(re.split(r"[\s=.]", value)[0]))
    is_alone = found.key not in claims and list(meant.values()).count(found) == 1
    names_an_engine = found.key == "LAUNCH_IMAGE" and any(engine in value for engine in ENGINES)
    return is_alone and (names_an_engine or (found.key == "MODEL" and "/" in value))


def _meaning(name: str, values: Mapping[str, str], project: str, catalogue: Catalogue) -> synonyms.Meaning | None:
    is_ours = name in options.KEYS or name.startswith(_PASSED_AS_THEY_ARE) or name in ("MODEL", "EXTRA_ARGS")
    is_service = name.startswith("SERVICE_") and "_".join((*name.split("_")[:2], "CMD")) in values
    if is_ours or is_service or (name.partition("__")[0] in catalogue.keys and name != "MODEL_PATH"):
        return synonyms.Meaning(name, True)
    if name in INTERNAL_PORT_VARIABLES:
        return None if "PORT" in values else synonyms.Meaning("PORT", True)
    if name in catalogue.variables:
        return None
    found = synonyms.meaning(name, catalogue)
    prefix, _, rest = name.partition("_")
    if synonyms.is_read(name, catalogue):
        may_be_a_setting = f"{prefix}_" in (*VARIABLE_PREFIXES, "NVIDIA_", "CUDA_")
        return found if found and found.is_certain and may_be_a_setting else None
    # A project puts its own name before its keys, as in QWEN_MODEL and QWEN_PORT.
    if not (found and found.is_certain) and prefix == project:
        return synonyms.meaning(rest, catalogue) or found
    near = None if found else near_miss(name.upper(), {*catalogue.keys})
    return synonyms.Meaning(near, False) if near else found


def _project_prefix(values: Mapping[str, str], catalogue: Catalogue) -> str:
    def is_certain(name: str) -> bool:
        return bool((found := synonyms.meaning(name, catalogue)) and found.is_certain)

    split = (name.partition("_") for name in values if not is_certain(name))
    counts = Counter(prefix for prefix, _, rest in split if is_certain(rest))
    return next((prefix for prefix, count in counts.most_common(1) if count >= _FEWEST_WITH_A_PREFIX), "")
