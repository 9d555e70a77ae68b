"""Finds models in folders, in the cache or on the hub, and downloads them, with the engine's Hugging Face client."""

from __future__ import annotations

import fnmatch
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.engines.in_engine.prelude import read_request, reply

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.tiktoken", "*.model.v*")
_TENSORS = ("*.safetensors", "*.bin", "*.pt")
_NO_WEIGHTS = ("training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt")
_WHOLE_MODELS = ("model*", "pytorch_model*", "consolidated*", "openvino*", "adapter_model*")
_OTHER_COPIES = ("onnx/*", "openvino/*", "original/*", "metal/*", "coreml/*", "runs/*", "*checkpoint*/*", "*/*/*")
_INDEX = "model.safetensors.index.json"
_REFUSALS = (401, 403, 404)
_SECONDS_A_REPORT = 5
_FILES_AT_ONCE = 8


def matching(names: list[str], patterns: Any) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def weights_among(names: list[str], patterns: list[str]) -> list[str]:
    """Choose as engines choose: the first format that the top folder has.

    Many repositories hold the same weights twice.
    """
    top = [name for name in names if "/" not in name and not matching([name], _NO_WEIGHTS)]
    return next(filter(None, (matching(top, [pattern]) for pattern in patterns)), [])


def weights_in(folder: Path, patterns: list[str]) -> tuple[int, str]:
    """Return the weights' size, and what is lacking."""
    names = weights_among([path.name for path in folder.glob("*") if path.exists()], patterns)
    size = sum((folder / name).stat().st_size for name in names)
    if patterns and not names:
        return 0, "it has no weights"
    if matching(names, ["model*.safetensors"]) and (folder / _INDEX).exists():
        shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        if absent := sorted(shard for shard in shards if not (folder / shard).exists()):
            return size, f"it lacks {absent[0]}, which its index names"
    return size, ""


def companions(names: list[str], weights: list[str]) -> list[str]:
    """Return what a model needs besides its weights: its configuration, its tokenizer, a pooling head and so on."""
    ours = [name for name in names if name not in weights and not matching([name], _OTHER_COPIES)]
    # An encoder's head is in a folder such as 2_Dense, and an image model's projector beside the weights.
    parts = matching(ours, ["[0-9]*_*/*.safetensors", "*-lora/*.safetensors"])
    beside = [name for name in matching(ours, _TENSORS) if "/" not in name] if weights else []
    parts += [name for name in beside if not matching([name], (*_WHOLE_MODELS, *_NO_WEIGHTS))]
    return [*matching(ours, _SMALL_FILES), *parts]


def repository_folder(cache: Path, name: str) -> Path:
    return cache / f"models--{name.replace('/', '--')}"


class Repository:
    """A model's folder in the client's cache."""

    def __init__(self, model: dict[str, Any]) -> None:
        from huggingface_hub import constants

        self.model, self.name, self.revision = model, model["name"], model["revision"]
        self.cache = Path(model["weights_cache"] or constants.HF_HUB_CACHE).expanduser().absolute()
        self.folder = repository_folder(self.cache, self.name)

    def cached_commit(self) -> str:
        """The result is empty unless the cache has the revision's weights and configuration."""
        commit = self.revision
        with suppress(OSError):
            commit = (self.folder / "refs" / self.revision).read_text().strip()
        snapshot = self.snapshot(commit)
        has_marker = any((snapshot / marker).exists() for marker in self.model["markers"])
        return str(commit) if has_marker and not weights_in(snapshot, self.model["patterns"])[1] else ""

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def stamp(self, commit: str) -> Path:
        """It marks a snapshot as whole. Another program may have left the weights without the chat template."""
        return self.folder / "fetched" / f"{commit}-{self.model['kind']}"

    def mark_whole(self, commit: str) -> None:
        with suppress(OSError):  # The cache may be read-only.
            self.stamp(commit).parent.mkdir(exist_ok=True)
            self.stamp(commit).touch()

    def here(self, commit: str) -> dict[str, Any]:
        size = weights_in(self.snapshot(commit), self.model["patterns"])[0]
        return {"state": "here", "path": str(self.snapshot(commit)), "weights": size, "commit": commit}


def locate(model: dict[str, Any]) -> dict[str, Any]:
    """A snapshot that is known to be whole needs no network."""
    name = os.path.expanduser(model["name"])
    if os.path.isfile(name):
        return {"state": "here", "path": name, "weights": os.path.getsize(name)}
    if os.path.isdir(name):
        size, lacking = weights_in(Path(name), model["patterns"])
        return {"state": "here", "path": name, "weights": size, "why": lacking}
    if name.startswith(("/", ".")) or name.count("/") > 1:
        return {"state": "refused", "why": "there is no such folder"}
    from huggingface_hub import constants

    repository = Repository(model)
    if commit := repository.cached_commit():
        if not (constants.HF_HUB_OFFLINE or model["is_pinned"] or repository.stamp(commit).exists()):
            answer = ask_hub(repository, commit)
            if answer.get("files"):
                return answer
            if answer["state"] == "absent":
                repository.mark_whole(commit)
        return repository.here(commit)
    if constants.HF_HUB_OFFLINE:
        why = f"it is not all in {repository.cache}, and HF_HUB_OFFLINE is set"
        return {"state": "refused", "why": f"{why}. Check the name, or fetch it with --set HF_HUB_OFFLINE=0"}
    return ask_hub(repository, repository.revision)


def ask_hub(repository: Repository, revision: str) -> dict[str, Any]:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import HFValidationError

    try:
        listing = HfApi().model_info(repository.name, revision=revision, files_metadata=True, timeout=30)
        sizes = {file.rfilename: file.size or 0 for file in listing.siblings}
        weights = weights_among(list(sizes), repository.model["patterns"])
        # Anyone may list a gated model, so one file is always asked for. Some mirrors list no sizes.
        for name in (name for name in weights if name == weights[0] or not sizes[name]):
            sizes[name] = get_hf_file_metadata(hf_hub_url(repository.name, name, revision=revision)).size or 0
    except Exception as error:
        return failure(error, is_refusal=isinstance(error, HFValidationError))
    cached = repository.cached_commit()
    commit = cached or listing.sha
    # vLLM refuses an adapter offline unless every file of its repository is there.
    is_adapter = repository.model["kind"] == "adapter"
    others = [name for name in sizes if name not in weights] if is_adapter else companions(list(sizes), weights)
    wanted = others if cached else others + weights
    absent = [name for name in wanted if not (repository.snapshot(commit) / name).exists()]
    nearest = next(folder for folder in (repository.folder, *repository.folder.parents) if folder.exists())
    return {
        "state": "absent",
        "path": str(repository.cache),
        "commit": commit,
        "weights": sum(sizes[name] for name in weights),
        "needed": sum(sizes[name] for name in absent),
        "free": shutil.disk_usage(nearest).free,
        "is_mounted": is_mounted(nearest),
        "files": absent,
    }


def is_mounted(folder: Path) -> bool:
    """Devices cannot tell: a container's root may be on the same file system as a folder that is bound into it."""
    points = {line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()} - {b"/"}
    real = folder.resolve()
    return any(os.fsencode(path).replace(b" ", rb"\040") in points for path in (real, *real.parents))


def status_of(error: Exception) -> int | None:
    """The client wraps a refusal that lacks the hub's own headers in an error about its cache."""
    response = getattr(error, "response", None)
    return getattr(getattr(error.__cause__, "response", None) if response is None else response, "status_code", None)


def failure(error: Exception, is_refusal: bool = False) -> dict[str, Any]:
    if (status := status_of(error)) in _REFUSALS:
        why = f"it is no folder, and the hub answers {status}. Check the name and the revision"
        return {"state": "refused", "why": f"{why}; a private or gated model needs HF_TOKEN"}
    why = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300].rstrip(".")
    return {"state": "refused" if is_refusal else "unknown", "why": why}


def bytes_on_disk(folder: Path) -> int:
    total = 0
    for path in folder.glob("blobs/*"):
        with suppress(OSError):  # It has just been finished, and renamed.
            total += path.stat().st_blocks * 512
    return total


def report_progress(folder: Path) -> None:
    before = bytes_on_disk(folder)
    while True:
        time.sleep(_SECONDS_A_REPORT)
        try:
            reply({"progress": bytes_on_disk(folder) - before})
        except OSError:  # Nobody waits for this any more.
            os._exit(1)


def download_file(repository: Repository, commit: str, name: str) -> None:
    """Some mirrors serve files only by branch, and name another commit for them than for their list of files."""
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(repository.name, name, revision=commit, cache_dir=repository.cache)
    except Exception as error:
        if status_of(error) != 404 or repository.revision == commit:
            raise
        path = hf_hub_download(repository.name, name, revision=repository.revision, cache_dir=repository.cache)
    if not (wanted := repository.snapshot(commit) / name).exists():
        wanted.parent.mkdir(parents=True, exist_ok=True)
        wanted.unlink(missing_ok=True)
        wanted.symlink_to(os.path.relpath(os.path.realpath(path), os.path.realpath(wanted.parent)))


def download(model: dict[str, Any], commit: str, files: list[str]) -> dict[str, Any]:
    """The weights come last, and then the branch is pointed at them, so that no start finds half a model."""
    repository = Repository(model)
    threading.Thread(target=report_progress, args=(repository.folder,), daemon=True).start()
    tensors = matching(files, _TENSORS)
    try:
        for names in ([name for name in files if name not in tensors], tensors):
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                list(pool.map(lambda name: download_file(repository, commit, name), names))
        if repository.revision != commit:
            (branch := repository.folder / "refs" / repository.revision).parent.mkdir(parents=True, exist_ok=True)
            branch.write_text(commit)
    except Exception as error:
        return failure(error)
    repository.mark_whole(commit)
    return repository.here(commit)


def main() -> None:
    request = read_request()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if "files" in request:
        reply(download(request["model"], request["commit"], request["files"]))
    else:
        reply({"found": list(map(locate, request["models"]))})
    os._exit(0)


if __name__ == "__main__":
    main()
