"""Finds models in folders, in the cache or on the hub, and downloads them, with the engine's Hugging Face client."""

from __future__ import annotations

import fnmatch
import glob
import json
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.engines.prelude import read_request, reply

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.tiktoken", "*.model.v*")
_NO_WEIGHTS = ("training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt")
_INDEX = "model.safetensors.index.json"
_REFUSALS = (401, 403, 404)
_SECONDS_A_REPORT = 5


def matching(names: list[str], patterns: Any) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def weights_among(names: list[str], patterns: list[str]) -> list[str]:
    """As engines choose: the first format that the top folder has. Many repositories hold the same weights twice."""
    top = [name for name in names if "/" not in name and not matching([name], _NO_WEIGHTS)]
    return next(filter(None, (matching(top, [pattern]) for pattern in patterns)), [])


def weights_in(folder: Path, patterns: list[str]) -> tuple[int, str]:
    """Their size, and what is lacking."""
    names = weights_among([path.name for path in folder.glob("*") if path.exists()], patterns)
    size = sum((folder / name).stat().st_size for name in names)
    if patterns and not names:
        return 0, "it has no weights"
    if matching(names, ["model*.safetensors"]) and (folder / _INDEX).exists():
        shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        if absent := sorted(shard for shard in shards if not (folder / shard).exists()):
            return size, f"it lacks {absent[0]}, which its index names"
    return size, ""


def repository_folder(model: dict[str, Any], is_for_weights: bool) -> Path:
    from huggingface_hub import constants

    cache = (is_for_weights and model["weights_cache"]) or constants.HF_HUB_CACHE
    return Path(cache, "models--" + model["name"].replace("/", "--"))


def snapshot(model: dict[str, Any], is_for_weights: bool) -> Path:
    folder, revision = repository_folder(model, is_for_weights), model["revision"]
    with suppress(OSError):
        revision = (folder / "refs" / revision).read_text().strip()
    return folder / "snapshots" / str(revision)


def locate(model: dict[str, Any]) -> dict[str, Any]:
    """The network is used only for what is not here."""
    name = os.path.expanduser(model["name"])
    if os.path.isfile(name):
        return {"state": "here", "path": name, "weights": os.path.getsize(name)}
    if os.path.isdir(name):
        size, lacking = weights_in(Path(name), model["patterns"])
        return {"state": "here", "path": name, "weights": size, "why": lacking}
    if name.startswith(("/", ".")) or name.count("/") > 1:
        return {"state": "refused", "why": "there is no such folder"}
    from huggingface_hub import constants

    size, lacking = weights_in(snapshot(model, True), model["patterns"])
    if not lacking and any((snapshot(model, False) / marker).exists() for marker in model["markers"]):
        return {"state": "here", "path": str(snapshot(model, False)), "weights": size}
    if constants.HF_HUB_OFFLINE:
        why = f"it is not all in {repository_folder(model, True).parent}, and HF_HUB_OFFLINE is set"
        return {"state": "refused", "why": f"{why}. Check the name, or fetch it with --set HF_HUB_OFFLINE=0"}
    return ask_hub(model)


def ask_hub(model: dict[str, Any]) -> dict[str, Any]:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import HFValidationError

    try:
        listing = HfApi().model_info(model["name"], revision=model["revision"], files_metadata=True, timeout=30)
        sizes = {file.rfilename: file.size or 0 for file in listing.siblings}
        weights = weights_among(list(sizes), model["patterns"])
        # Anyone may list a gated model, so one file is always asked for. Some mirrors list no sizes.
        for name in (name for name in weights if name == weights[0] or not sizes[name]):
            sizes[name] = get_hf_file_metadata(hf_hub_url(model["name"], name, revision=model["revision"])).size or 0
    except Exception as error:
        return failure(error, is_refusal=isinstance(error, HFValidationError))
    small = [name for name in matching(list(sizes), _SMALL_FILES) if "/" not in name or name.endswith("/config.json")]
    absent = [name for name in small if not (snapshot(model, False) / name).exists()]
    absent += [name for name in weights if not (snapshot(model, True) / name).exists()]
    target = repository_folder(model, True)
    return {
        "state": "absent",
        "path": str(target.parent),
        "weights": sum(sizes[name] for name in weights),
        "needed": sum(sizes[name] for name in absent),
        "free": shutil.disk_usage(next(folder for folder in (target, *target.parents) if folder.exists())).free,
        "files": [small, weights + matching(small, [_INDEX])],
    }


def failure(error: Exception, is_refusal: bool = False) -> dict[str, Any]:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in _REFUSALS:
        why = f"it is no folder, and the hub answers {status}. Check the name and the revision"
        return {"state": "refused", "why": f"{why}; a private or gated model needs HF_TOKEN"}
    why = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300].rstrip(".")
    return {"state": "refused" if is_refusal else "unknown", "why": why}


def bytes_on_disk(folder: Path) -> int:
    total = 0
    for path in folder.glob("blobs/*"):
        with suppress(OSError):  # it has just been finished, and renamed
            total += path.stat().st_blocks * 512
    return total


def report_progress(folder: Path) -> None:
    before = bytes_on_disk(folder)
    while True:
        time.sleep(_SECONDS_A_REPORT)
        try:
            reply({"progress": bytes_on_disk(folder) - before})
        except OSError:  # nobody waits for this any more
            os._exit(1)


def download(model: dict[str, Any], files: list[list[str]]) -> dict[str, Any]:
    """The weights come last, so that having them means having everything."""
    from huggingface_hub import snapshot_download

    threading.Thread(target=report_progress, args=(repository_folder(model, True),), daemon=True).start()
    try:
        for names, cache in zip(files, (None, model["weights_cache"] or None)):  # noqa: B905 (Python 3.9)
            if names:
                exact = list(map(glob.escape, names))
                snapshot_download(model["name"], revision=model["revision"], allow_patterns=exact, cache_dir=cache)
    except Exception as error:
        return failure(error)
    # Where the hub has gone away meanwhile, the client answers with whatever its cache holds.
    if absent := [name for name in files[1] if not (snapshot(model, True) / name).exists()]:
        return {"state": "unknown", "why": f"{absent[0]} did not arrive"}
    return {"state": "here"}


def main() -> None:
    request = read_request()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if "files" in request:
        reply(download(request["model"], request["files"]))
    else:
        reply({"found": list(map(locate, request["models"]))})
    os._exit(0)


if __name__ == "__main__":
    main()
