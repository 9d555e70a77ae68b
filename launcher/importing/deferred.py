"""Parts of a value that an import cannot fill in, marked with Unicode's noncharacters so that they pass as text.

A reference to the caller's environment stays a reference in the config. An unknown, such as the output of a program
that was not run, keeps its setting out of the config.
"""

import os
import re
import shlex
from collections.abc import Iterable

from launcher.config.expansion import split_words

ALWAYS_SET = ("HOME", "USER", "PATH")
_OPEN, _OPEN_UNKNOWN, _CLOSE, _BLANK = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_INNERMOST = re.compile(rf"{_OPEN}(\w+)([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_UNKNOWN = re.compile(f"{_OPEN_UNKNOWN}(.*?){_CLOSE}")
_BARE = re.compile(rf"[\w@%+=:,./{_OPEN}{_CLOSE}-]*", re.ASCII)


def reference(name: str, operation: str = "") -> str:
    """Return `${name}`, or with an operation such as `:+more`."""
    return f"{_OPEN}{name}{operation}{_CLOSE}"


def unknown(source: str) -> str:
    return f"{_OPEN_UNKNOWN}{source.replace(' ', _BLANK)}{_CLOSE}"


def unknown_in(text: str) -> str:
    """Return where the first unknown part would have come from."""
    return found[1].replace(_BLANK, " ") if (found := _UNKNOWN.search(text)) else ""


def unset_in(text: str) -> list[str]:
    """Return the variables that it needs from the caller, and that the caller may not have."""
    return [name for name, operation in _INNERMOST.findall(text) if not operation and name not in ALWAYS_SET]


def refers_to(text: str, name: str) -> bool:
    return any(found == name for found, _ in _INNERMOST.findall(text))


def is_unset(word: str) -> bool:
    """Return whether it is nothing but such a variable."""
    return bool(_INNERMOST.fullmatch(word) and unset_in(word))


def with_operation(text: str, operation: str) -> str:
    for name in unset_in(text):
        text = text.replace(reference(name), reference(name, operation))
    return text


def here(text: str) -> str:
    """Return the text as it is for this user in a bare environment: for finding files and deciding tests."""
    while _INNERMOST.search(text):
        text = _INNERMOST.sub(lambda found: os.environ.get(found[1], "") if found[1] in ALWAYS_SET else "", text)
    return text


def absolute(folder: str, path: str) -> str:
    if path.startswith((_OPEN, _OPEN_UNKNOWN)):
        return path
    return os.path.normpath(os.path.join(here(folder) if ".." in path else folder, path))


def shown(text: str) -> str:
    text = _UNKNOWN.sub("…", text)
    text = re.sub(rf"{_OPEN}(\w+){_CLOSE}(?![\w{_OPEN}])", r"$\1", text)
    return text.replace(_OPEN, "${").replace(_CLOSE, "}")


def quoted(value: str) -> str:
    """Write it in the plainest quoting that a config reads back as this value."""
    if _BARE.fullmatch(value):
        return shown(value)
    if "'" not in value and _OPEN not in value:
        return f"'{value}'"
    return '"' + shown(re.sub(r'[\\"$`]', r"\\\g<0>", value)) + '"'


def joined(words: Iterable[str]) -> str:
    """Write the words as one value that splits into these words again."""
    return " ".join(word if _stays_whole(word) else _as_one_word(word) for word in words)


def _as_one_word(word: str) -> str:
    return f'"{word}"' if "'" in word and not re.search(r'["\\]', word) else shlex.quote(word)


def _stays_whole(word: str) -> bool:
    try:
        return split_words(word) == [word]
    except ValueError:
        return False
