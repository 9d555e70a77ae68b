"""Refuses in the ways that vLLM does, and notes in FAKE_BUILDS how it was called."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

from vllm.config import whole

current_platform = SimpleNamespace(is_cuda=lambda: False)


class AsyncEngineArgs(SimpleNamespace):
    @classmethod
    def from_cli_args(cls, args):
        return cls(**vars(args))

    def create_engine_config(self, usage_context, headless=False):
        with open(os.environ["FAKE_BUILDS"], "a") as log:
            print(json.dumps({"args": vars(self), "env": dict(os.environ)}), file=log)
        if os.environ.get("FAKE_BUILD") == "dies":
            os.abort()
        if os.environ.get("FAKE_BUILD") == "imports":
            raise ValueError("Cannot load the configuration.") from ImportError("libcuda.so.1")
        if self.enable_sleep_mode and not current_platform.is_cuda():
            raise ValueError("enable_sleep_mode is not supported here.")
        if self.hf_overrides and not current_platform.is_cuda():
            raise ValueError("These hf_overrides are not supported here.")
        model = json.loads(Path(self.model, "config.json").read_text()) if os.path.isdir(self.model) else {}
        longest = model.get("longest", 8192)
        if int(self.max_model_len or 0) > longest:
            raise ValueError(f"max_model_len is greater than {longest}. It may cause a CUDA array out-of-bounds error.")
        if int(self.max_num_seqs or 1) > int(self.max_num_batched_tokens or 2048):
            raise ValueError("max_num_batched_tokens must be at least max_num_seqs.")
        if self.quantization:
            raise ValueError(f"The checkpoint is stored otherwise. {os.environ.get('VLLM_API_KEY')}")
        return whole.build(self, int(self.max_model_len or longest))
