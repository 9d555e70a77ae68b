"""SWEEP_DATASET: a file of prompts, or the name of one of `vllm bench serve`'s data sets."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from launcher import storage

MOST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Dataset:
    name: str  # This names one of vLLM's data sets, or a file.
    path: str = ""
    digest: str = ""  # With a digest of the prompts, nights on different text are never compared.
    count: int = 0

    @classmethod
    def find(cls, text: str, folders: list[Path]) -> "Dataset":
        """Raises ValueError."""
        places = [folder / Path(text).expanduser() for folder in folders]
        if path := next((place for place in places if place.is_file()), None):
            prompts = read(path)
            return cls(path.name, str(path.resolve()), storage.digest(prompts), len(prompts))
        if re.fullmatch(r"[\w-]+", text):
            return cls(text)
        raise ValueError(f"there is no file {places[0]}")


def read(path: Path) -> list[str]:
    """Raises ValueError, which names the line."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"the file is past the limit of {MOST_BYTES // 2**20} MiB; take a sample of its lines")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it so") from None
    if prompts := [_prompt(line, f"{path}:{number}") for number, line in enumerate(lines, 1) if line.strip()]:
        return prompts
    raise ValueError(f"{path} holds no prompt")


def _prompt(line: str, where: str) -> str:
    try:
        prompt = json.loads(line)["prompt"]
    except (ValueError, LookupError, TypeError, RecursionError):
        prompt = None
    if not (isinstance(prompt, str) and prompt):
        raise ValueError(f'{where} is not a line such as {{"prompt": "some text"}}')
    return prompt
