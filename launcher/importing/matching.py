"""Which setting each key of a file stands for, judged with the file's other keys in view."""

import re
from collections.abc import Mapping

from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import INTERNAL_PORT_VARIABLES, VARIABLE_PREFIXES
from launcher.plan import options, synonyms
from launcher.plan.arguments import near_miss
from launcher.plan.synonyms import Meaning

_PASSED_AS_THEY_ARE = ("_", "FLAG_", "ENV_", "SWEEP_VARY_", "LAUNCH_NODE_")
_MOST_KEYS = 2000


def match(values: Mapping[str, str], catalogue: Catalogue) -> tuple[dict[str, Meaning | None], dict[str, str]]:
    """Return each key's meaning, and for each setting the key that gets to set it."""
    if len(values) > _MOST_KEYS:
        raise ValueError(f"it sets more than the limit of {_MOST_KEYS:,} keys")
    meant = {name: _meaning(name, values, catalogue) for name in values}
    claims: dict[str, str] = {}
    for name in sorted(values, key=lambda name: _claim(name, values[name], meant[name])):
        if (found := meant[name]) and found.is_certain and values[name]:
            claims.setdefault(found.key, name)
    return meant, claims


def _claim(name: str, value: str, found: Meaning | None) -> tuple[bool, ...]:
    """Of two keys for one setting, the lower wins. Beside VLLM_PORT, a plain PORT is another service's."""
    is_only_a_label = name.endswith("_NAME") and "/" not in value
    is_our_spelling = found is not None and found.key == name
    return is_only_a_label, name.endswith("_DIR"), not name.startswith(VARIABLE_PREFIXES), not is_our_spelling


def _meaning(name: str, values: Mapping[str, str], catalogue: Catalogue) -> Meaning | None:
    is_ours = name in options.KEYS or name.startswith(_PASSED_AS_THEY_ARE) or name in ("MODEL", "EXTRA_ARGS")
    is_service = name.startswith("SERVICE_") and "_".join((*name.split("_")[:2], "CMD")) in values
    if is_ours or is_service:
        return Meaning(name, True)
    found = synonyms.meaning(name, catalogue)
    if _is_flags(values[name], catalogue) and not (found and found.key == "LAUNCH_CONTAINER_ARGS"):
        return Meaning("EXTRA_ARGS", True)
    if name.partition("__")[0] in catalogue.keys and name != "MODEL_PATH":
        return Meaning(name, True)
    if name in INTERNAL_PORT_VARIABLES:
        return Meaning("PORT", True)
    if name in catalogue.variables:
        return None
    if synonyms.is_read(name, catalogue):
        may_be_a_setting = name.startswith((*VARIABLE_PREFIXES, "NVIDIA_", "CUDA_"))
        return found if found and found.is_certain and may_be_a_setting else None
    near = None if found else near_miss(name.upper(), {*catalogue.keys})
    return Meaning(near, False) if near else found


def _is_flags(value: str, catalogue: Catalogue) -> bool:
    """A fork or another version has a few flags of its own, and another program has many."""
    known = [bool(catalogue.option(flag)) for flag in re.findall(r"(?<!\S)--[\w-]+", value)]
    return value.lstrip().startswith("-") and 3 * sum(known) >= 2 * len(known) > 0
