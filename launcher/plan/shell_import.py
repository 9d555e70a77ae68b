"""`launch import` of a shell-style env file: the one place where bash evaluates a file."""

import os
import re
import tempfile
from pathlib import Path

from launcher.config.envfile import decode_text, read_bytes
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Catalogue
from launcher.errors import ConfigError
from launcher.host import commands
from launcher.plan import spellings
from launcher.plan.importer import Imported
from launcher.plan.variables import contributes

_TIMEOUT = 10
_END = "__launch_reached_the_end"
_SHELLS_OWN = re.compile(
    r"_|PWD|OLDPWD|SHLVL|BASH\w*|PIPESTATUS|DIRSTACK|FUNCNAME|LINENO|S?RANDOM|SECONDS|EPOCH\w+|__launch\w+"
)
# Each file is sourced as a clean copy, from its own folder, and then every variable is written out.
_SCRIPT = r"""
__launch_dump() {
  for __launch_name in $(compgen -v); do
    declare -n __launch_value=$__launch_name
    printf '%s=%s\0' "$__launch_name" "${__launch_value[*]-}"
    unset -n __launch_value
  done > "$1"
}
__launch_scratch=$1; shift
__launch_dump "$__launch_scratch/start"
for __launch_file in "$@"; do
  cd "$(dirname "$__launch_file")" || exit
  . "$__launch_file"
  set +eu
  __launch_dump "$__launch_scratch/$((++__launch_count))"
  unset __launch_reached_the_end
done
"""


def _evaluate(files: list[Path]) -> list[dict[str, str]]:
    """The variables at the start, and after each file."""
    with tempfile.TemporaryDirectory() as scratch:
        copies = [_clean_copy(path, Path(scratch, f"copy{number}")) for number, path in enumerate(files)]
        env = {name: os.environ[name] for name in ("PATH", "HOME", "USER") if name in os.environ}
        result = commands.run(
            ["bash", "--norc", "-c", _SCRIPT, "bash", scratch, *map(str, copies)], timeout=_TIMEOUT, env=env
        )
        said = result.stderr.strip()
        for path, copy in zip(files, copies, strict=True):
            said = said.replace(str(copy), str(path))
        dumps = []
        for number, file in enumerate([None, *files]):
            written = Path(scratch, str(number or "start"))
            pairs = os.fsdecode(written.read_bytes()).split("\0")[:-1] if written.exists() else []
            dumps.append(dict(pair.split("=", 1) for pair in pairs))
            if file and (_END not in dumps[-1] or re.search(r"line \d+: ", said)):
                raise ConfigError(f"{file} did not evaluate to its end, so nothing was imported. {said}".strip())
        copied = {str(copy.parent): str(path.resolve().parent) for path, copy in zip(files, copies, strict=True)}
    for dump in dumps:
        for name in dump:
            for copy_folder, folder in copied.items():
                dump[name] = dump[name].replace(copy_folder, folder)
    return dumps


def _clean_copy(path: Path, mirror: Path) -> Path:
    """Without CRLF or a BOM, with a last line that marks the end, and with the file's neighbours linked in."""
    folder = mirror / path.resolve().parent.relative_to("/")
    folder.mkdir(parents=True)
    for level in (folder, *folder.parents[: len(folder.parts) - len(mirror.parts)]):
        for neighbour in Path("/", level.relative_to(mirror)).glob("*"):
            if not os.path.lexists(level / neighbour.name) and neighbour != path.resolve():
                (level / neighbour.name).symlink_to(neighbour)
    copy = folder / path.resolve().name
    copy.write_text(f"{decode_text(read_bytes(path), str(path))}\n\n{_END}=1\n")
    return copy


def from_shell(path: Path, base: Path | None) -> Imported:
    *_, before, after = _evaluate([base, path] if base else [path])
    changed = {
        name: value for name, value in after.items() if before.get(name) != value and not _SHELLS_OWN.fullmatch(name)
    }
    text = decode_text(read_bytes(path), str(path))
    names = sorted(changed, key=lambda name: (text.find(f"{name}="), name))
    result = Imported(Catalogue("vllm"))
    old = [name for name in names if name in (*spellings.OLD_VARIABLE_LISTS, *spellings.OLD_RENAMED, "LABEL")]
    result.builds_on = "A" if old else ""
    if "KV_BYTES_OVERRIDE" in changed and changed["KV_BYTES_OVERRIDE"] and "PROD_KV_BYTES" in names:
        names.remove("PROD_KV_BYTES")
    for name in sorted(names, key=lambda name: name.startswith("EXP_")):  # an experiment's own values win
        try:
            _carry(result, name, changed[name], after)
        except ValueError as error:
            raise ConfigError(f"{path}: {name}: {error}") from None
    return result


def _carry(result: Imported, name: str, value: str, everything: dict[str, str]) -> None:
    if "\r" in value:
        raise ValueError("it holds a carriage return, so a file that is sourced has Windows line ends")
    is_flag = name in result.catalogue.keys
    stripped = name.removeprefix("VLLM_")
    key = spellings.OLD_RENAMED.get(name) or spellings.COMMON.get(name) or name
    if stripped in result.catalogue.keys and (
        name not in result.catalogue.variables or (name == "VLLM_PORT" and "PORT" not in everything)
    ):
        key = stripped
    if name in spellings.OLD_VARIABLE_LISTS:
        for word in value.split():
            variable, has_value, content = word.partition("=")
            if has_value:
                result.add_variable(variable, content)
            elif word != "-e":
                result.left_out.append(f"{word} in {name} is not KEY=VALUE")
    elif key == "EXTRA_ARGS":
        result.add_arguments(split_words(value))
    elif key == "LAUNCH_NODES":
        result.set(key, " ".join(filter(None, map(everything.get, ("HEAD", "WORKER")))))
    elif key == "LAUNCH_CONTAINER_ARGS":
        result.append(key, value.replace("\\$", "$"))
    elif name == "LABEL":
        result.left_out.append(f"LABEL: save this as configs/{value}.env, or use --name {value}")
    elif name in result.catalogue.removed:
        result.left_out.append(f"{name}: the engine no longer has this flag")
    elif key != name or is_flag:
        if value or name == "SPEC_OVERRIDE" or is_flag:
            result.set(key, value)
    elif name.isupper() and (not result.builds_on or contributes(name)):
        result.set(name, value)
    else:
        result.left_out.append(f"{name}: a helper of the script, which never reached the engine")
