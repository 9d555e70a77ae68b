"""A set-up on `standin/askable`, a small imitation of vLLM and of the hub's client."""

import json
import shutil

from harness import ENGINE, STANDIN

from launcher.preflight import deep
from launcher.preflight.fetch import fetch

GIB = 2**30
SHARDS = {"model-1.safetensors": GIB // 4, "model-2.safetensors": GIB // 4, "model.safetensors.index.json": 9}
REPOSITORY = {"config.json": 9, "tokenizer.json": 9, **SHARDS, "pytorch_model.bin": GIB, "onnx/model.safetensors": GIB}


class Bench:
    """A set-up on the imitation, whose own settings begin at line 2 of configs/a.env."""

    def __init__(self, machine, composed):
        self.machine, self._composed, self.said = machine, composed, []
        self.packages = shutil.copytree(STANDIN / "askable", machine.folder / "packages")
        self.model = machine.write("model/config.json", "{}").parent
        self.weigh(1)
        self.hub, self.cache = machine.folder / "hub.json", machine.folder / "cache"
        self.hub.write_text(json.dumps({"acme/tiny": REPOSITORY, "acme/gated": REPOSITORY}))
        machine.write(
            "profiles/askable.env",
            f"LAUNCH_ENGINE_CMD={ENGINE}\nMODEL={self.model}\nPORT=auto\nPYTHONPATH={self.packages}\nTMPDIR=/tmp\n"
            f"ENV_FAKE_BUILDS={machine.folder}/builds\nENV_FAKE_HUB={self.hub}\nHF_HUB_CACHE={self.cache}\n",
        )

    def weigh(self, gib):
        with (self.model / "model.safetensors").open("wb") as sparse:
            sparse.truncate(gib * GIB)

    def compose(self, *lines, name="a"):
        self.machine.write("configs/a.env", "\n".join(["LAUNCH_USE=askable", *lines, ""]))
        composition = self._composed(name=name)
        composition.findings.raise_errors()
        return composition

    def check(self, *lines, **options):
        found = self.compose(*lines, **options)
        return list(map(str, deep.check(found.plan, found.variables.secret_values, found.settings.where)))

    def fetch(self, *lines, **options):
        found = self.compose(*lines, **options)
        fetch(found.plan, found.variables.secret_values, self.said.append)

    def fetched(self, cache=None):
        return sorted(path.name for path in (cache or self.cache).glob("*/snapshots/*/*"))

    def builds(self):
        return list(map(json.loads, (self.machine.folder / "builds").read_text().splitlines()))

    def doctor(self, *lines, code=0):
        self.compose(*lines)
        return self.machine.json("doctor", "a", code=code)
