"""The hub is the JSON file FAKE_HUB: {repository: {file: size}}. Without that file, the network is down."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

constants = SimpleNamespace(HF_HUB_CACHE=os.environ["HF_HUB_CACHE"], HF_HUB_OFFLINE=os.environ.get("HF_HUB_OFFLINE"))
sys.modules["huggingface_hub.utils"] = SimpleNamespace(HFValidationError=UnicodeError)


class NotFound(Exception):
    response = SimpleNamespace(status_code=404)


def _files(name):
    if not os.path.exists(os.environ["FAKE_HUB"]):
        raise ConnectionError("no route")
    hub = json.loads(Path(os.environ["FAKE_HUB"]).read_text())
    if name not in hub:
        raise NotFound
    return hub[name]


class HfApi:
    def model_info(self, name, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=f, size=size) for f, size in _files(name).items()])


def hf_hub_url(name, file, revision):
    return name, file


def get_hf_file_metadata(url):
    name, file = url
    if "gated" in name and os.environ.get("HF_TOKEN") != "hf_letmein":
        raise NotFound
    return SimpleNamespace(size=_files(name)[file])


def snapshot_download(name, revision, allow_patterns, cache_dir):
    folder = Path(cache_dir or constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    for part in ("refs", "blobs", "snapshots/abc"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "refs" / revision).write_text("abc")
    for file in allow_patterns:
        if file == os.environ.get("FAKE_BREAKS_AT"):
            raise ConnectionError("reset")
        shards = {shard: shard for shard in _files(name) if shard.startswith("model-")}
        (folder / "snapshots/abc" / file).write_text(json.dumps({"weight_map": shards}))
        time.sleep(float(os.environ.get("FAKE_SLOW", 0)) * file.endswith(".safetensors"))
