"""The hub is the JSON file FAKE_HUB: {repository: {file: size}}. Without that file, the network is down.

Its key "main" is the commit of every repository's branch. real/test_models.py has the real client.
"""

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


def _hub():
    if not os.path.exists(os.environ["FAKE_HUB"]):
        raise ConnectionError("no route")
    return json.loads(Path(os.environ["FAKE_HUB"]).read_text())


def _files(name):
    if name not in _hub():
        raise NotFound
    return _hub()[name]


def _commit(revision):
    return _hub().get("main", "a" * 40) if revision == "main" else revision


class HfApi:
    def model_info(self, name, revision, **_):
        files = [SimpleNamespace(rfilename=file, size=size) for file, size in _files(name).items()]
        return SimpleNamespace(sha=_commit(revision), siblings=files)


def hf_hub_url(name, file, revision):
    return name, file


def get_hf_file_metadata(url):
    name, file = url
    if "gated" in name and os.environ.get("HF_TOKEN") != "hf_letmein":
        raise NotFound
    return SimpleNamespace(size=_files(name)[file])


def hf_hub_download(name, file, revision, cache_dir):
    if file == os.environ.get("FAKE_BREAKS_AT"):
        raise ConnectionError("reset")
    path = Path(cache_dir, "models--" + name.replace("/", "--"), "snapshots", _commit(revision), file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"weight_map": {shard: shard for shard in _files(name) if shard.startswith("model-")}}))
    time.sleep(float(os.environ.get("FAKE_SLOW", 0)) * 2 * file.endswith(".safetensors"))
    return path
