"""As much of vLLM as the inquiry and the deep check import. The server is still ../engine.py."""

import argparse
import sys
from types import ModuleType, SimpleNamespace

_VALUED = """host port max-model-len tensor-parallel-size max-num-seqs max-num-batched-tokens kv-cache-memory-bytes
gpu-memory-utilization quantization hf-overrides speculative-config tool-call-parser tool-parser-plugin revision
reasoning-parser ssl-certfile ssl-keyfile download-dir load-format distributed-executor-backend nnodes node-rank
master-addr shutdown-timeout api-key middleware served-model-name master-port"""


class ServeSubcommand:
    def subparser_init(self, subparsers):
        parser = subparsers.add_parser("serve")
        parser.add_argument("model_tag")
        parser.add_argument("--chat-template")
        parser.add_argument("--lora-modules", nargs="+")
        for name in _VALUED.split():
            parser.add_argument(f"--{name}", type=dict_or_text if name.endswith("-config") else None)
        for name in ("enable-auto-tool-choice", "enable-sleep-mode", "enable-lora", "headless"):
            parser.add_argument(f"--{name}", action="store_true")
        return parser

    def validate(self, args):
        pass


def dict_or_text(text):
    return {} if text == "{}" else text


def _offer(name, **members):
    parts = f"vllm.{name}".split(".")
    for end in range(2, len(parts) + 1):
        module = sys.modules.setdefault(".".join(parts[:end]), ModuleType(parts[end - 1]))
        setattr(sys.modules[".".join(parts[: end - 1])], parts[end - 1], module)
    vars(module).update(members)


_offer("entrypoints.cli.serve", ServeSubcommand=ServeSubcommand)
_offer("utils.argparse_utils", FlexibleArgumentParser=argparse.ArgumentParser)
_offer("platforms", resolve_current_platform_cls_qualname=lambda: "CpuPlatform")
_offer("platforms.cpu", CpuPlatform=type("CpuPlatform", (), {}))
_offer("envs", environment_variables=["VLLM_TARGET_DEVICE", "VLLM_RPC_BASE_PATH", "VLLM_API_KEY"])
_offer("plugins", load_general_plugins=lambda: None)
_offer("usage.usage_lib", UsageContext=SimpleNamespace(OPENAI_API_SERVER=None))
_offer("tool_parsers", ToolParserManager=SimpleNamespace(list_registered=lambda: ["hermes", "qwen3_coder"]))
_offer("reasoning", ReasoningParserManager=SimpleNamespace(list_registered=lambda: ["qwen3"]))
