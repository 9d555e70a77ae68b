"""Runs in the engine's interpreter, and has SGLang read its flags and the model's configuration."""

from __future__ import annotations

import contextlib
import io
import os
from pathlib import Path
from typing import Any

from launcher.engines.in_engine.prelude import read_request, reply

_KV_BYTES = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}


class Refused(Exception):
    def __init__(self, text: object, flag: str = "") -> None:
        super().__init__(" ".join(str(text).split()))
        self.flag = flag


def parse(words: list[str]) -> Any:
    from sglang.srt.server_args import prepare_server_args

    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            return prepare_server_args(words)
        except SystemExit:
            raise Refused(complaint.getvalue().rpartition(": error: ")[2]) from None


def read_model(args: Any, path: str) -> Any:
    """Only what holds on any device is passed on."""
    from sglang.srt.configs.model_config import ModelConfig

    try:
        return ModelConfig(
            path,
            trust_remote_code=args.trust_remote_code,
            revision=args.revision,
            context_length=args.context_length,
            model_override_args=args.json_model_override_args,
            dtype=args.dtype,
        )
    except ValueError as error:
        if "derived context_length" not in str(error):
            raise
        raise Refused(error, "context-length") from None


def check_heads(args: Any, model: Any) -> None:
    splits = [getattr(args, name, 1) for name in ("dp_size", "attn_dp_size", "attn_cp_size")]
    if max(filter(None, splits), default=1) == 1 and (heads := model.num_attention_heads) % args.tp_size:
        raise Refused(f"the model's {heads} attention heads do not divide among {args.tp_size} GPUs", "tp-size")


def resolve(args: Any) -> None:
    """This is the first step of its start. It asks the device, so it can be taken only for the CPU."""
    try:
        args.resolve_once()
        args.check_server_args()
    except (ValueError, AssertionError) as error:
        raise Refused(error) from None


def sizes(args: Any, model: Any) -> dict[str, int]:
    """A token's size is told only for plain attention."""
    width = model.dtype.itemsize if args.kv_cache_dtype == "auto" else _KV_BYTES.get(args.kv_cache_dtype, 0)
    numbers = 2 * model.get_num_kv_heads(args.tp_size) * model.head_dim * model.num_hidden_layers // args.pp_size
    is_plain = model.attention_arch.name == "MHA" and not getattr(model.hf_text_config, "layer_types", None)
    return {"context": model.context_len, "token_bytes": numbers * width if is_plain else 0}


def main() -> None:
    request = read_request()
    with contextlib.suppress(OSError):  # If memory runs out, this goes first, and not an engine that serves.
        Path("/proc/self/oom_score_adj").write_text("1000")
    answer: dict[str, Any] = {"sizes": {}}
    try:
        args = parse([word for option in request["options"] for word in option["words"]])
        model = read_model(args, request["model"])
        check_heads(args, model)
        with contextlib.suppress(Exception):  # Only an estimate needs them.
            answer["sizes"] = sizes(args, model)
        if args.device == "cpu":
            resolve(args)
    except Refused as refusal:
        answer["refusal"] = {"flag": refusal.flag, "text": str(refusal)}
    except Exception as error:
        answer["obstacle"] = {"text": f"{type(error).__name__}: {error}"}
    reply(answer)
    os._exit(0)  # The engine's imports leave threads behind.


if __name__ == "__main__":
    main()
