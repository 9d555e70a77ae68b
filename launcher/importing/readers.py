"""An env file is often only a part of a set-up. This finds the Compose file or script that has the rest."""

import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from launcher.config.envfile import read_text
from launcher.errors import ConfigError

TEMPLATE = re.compile(r"\.(example|sample|template)$")
_STARTS_AN_ENGINE = re.compile(r"(?im)^[^#\n]*(image:.*(vllm|sglang)|(vllm|sglang)\S* +serve|_server\b|--model\b)")
_FOLDER_OF_ENV_FILES = re.compile(r"\.?(env|environment|preset|profile|conf|config|model|recipe)s?")
_MOST_FILES, _MOST_NAMED = 300, 3


def where_the_rest_is(path: Path, names: Collection[str]) -> str:
    """Return a note on the env file that sets these names."""
    own_name, weights = re.compile(rf"(?<![\w.]){re.escape(TEMPLATE.sub('', path.name))}\b"), {}
    for file in list(_nearby(path))[:_MOST_FILES]:
        with suppress(ConfigError):  # A neighbour that cannot be read is no fault of this file.
            text = read_text(file)
            uses = len({*re.findall(r"\$\{?(\w+)", text)} & {*names}) + 2 * bool(own_name.search(text))
            if uses >= min(2, len(names)) and _STARTS_AN_ENGINE.search(text) and file != path.absolute():
                # A script may be only the entrypoint of a Compose file.
                weights[os.path.relpath(file)] = uses * (1 if file.suffix == ".sh" else 2)
    if not (found := sorted(weights, key=lambda file: -weights[file])[:_MOST_NAMED]):
        return "Flags may live elsewhere, in a script or a Compose file. If so, import that, with this file as --base."
    command = shlex.join(["launch", "import", found[0], "--base", str(path)])
    others = f" ({' and '.join(found[1:])} may read it too)" if found[1:] else ""
    return f"This is only a part of a set-up, which {found[0]} reads{others}. For the whole, run: {command}"


def _nearby(path: Path) -> Iterator[Path]:
    """Yield the files beside it, and in folders below that have no .env of their own. In env/, start from above."""
    folder = path.absolute().parent
    top = folder.parent if _FOLDER_OF_ENV_FILES.fullmatch(folder.name) else folder
    for pattern in ("*.y*ml", "*.sh", "*.service", "*/*.y*ml", "*/*.sh", "*/*.service"):
        for file in filter(os.path.isfile, sorted(top.glob(pattern))):
            if file.parent in (top, folder) or not os.path.exists(file.parent / ".env"):
                yield file
