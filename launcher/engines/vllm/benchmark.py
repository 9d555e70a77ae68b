"""`vllm bench serve`, which measures any engine unless a sweep names a benchmark of its own."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.engines.flags import Flags
from launcher.storage import Json

PROGRAM = "vllm"
SERVER = Path(__file__).parent / "in_engine/bench_server.py"
_PERCENTILES = ("--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "90,95,99")
_WITH_OWN_OUTPUT_FLAG = ("custom", "sharegpt", "sonnet", "hf", "spec_bench", "speed_bench", "prefix_repetition")


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    request_rate: float | None
    input_tokens: int
    output_tokens: int
    shared_tokens: int  # Every prompt begins with the same ones.
    seed: int
    limits: Mapping[str, float]  # A request has to keep these latencies to count as goodput.
    dataset: str = ""
    prompts: Path | None = None
    salts_cache: bool = False  # Real prompts recur, and one cell must not be served from another's cache.

    def arguments(self, url: str, model: str, served_name: str, result: Path) -> list[str]:
        options = {
            "base-url": url,
            "model": model,
            "served-model-name": served_name,
            **self._data(),
            "max-concurrency": self.concurrency,
            "num-prompts": self.requests,
            **({"request-rate": self.request_rate} if self.request_rate else {}),
            "seed": self.seed,
            "temperature": 0,
            "ready-check-timeout-sec": 0,
            "result-filename": result,
        }
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        words += ["--ignore-eos", "--disable-tqdm", "--save-result"]
        if url.startswith("https:"):
            words.append("--insecure")
        if self.limits:
            words += ["--goodput", *(f"{latency}:{limit}" for latency, limit in self.limits.items())]
        return [*words, *_PERCENTILES]

    def _data(self) -> dict[str, object]:
        options: dict[str, object] = {"dataset-name": "random", "random-output-len": self.output_tokens}
        if self.input_tokens:
            options["random-input-len"] = self.input_tokens - self.shared_tokens
        if self.shared_tokens:
            options["random-prefix-len"] = self.shared_tokens
        if self.salts_cache:
            options["extra-body"] = json.dumps({"cache_salt": str(self.seed)})
        if self.prompts:
            options["dataset-path"] = self.prompts
        if name := "custom" if self.prompts else self.dataset:
            options["dataset-name"] = name
        if name in _WITH_OWN_OUTPUT_FLAG:
            options[f"{name.replace('_', '-')}-output-len"] = self.output_tokens
        return options


def program_for(engine_command: tuple[str, ...], is_own: bool) -> tuple[str, ...]:
    """For another engine it is the one beside that engine, or else on PATH."""
    beside = os.path.join(os.path.dirname(engine_command[0]), PROGRAM)
    return engine_command if is_own else (beside if os.path.isabs(beside) and os.path.exists(beside) else PROGRAM,)


def tokenizer_arguments(flags: Flags, tokenizer_flag: str) -> list[str]:
    """The benchmark has to count tokens as the engine does."""
    names = {tokenizer_flag: "tokenizer", "tokenizer-mode": "tokenizer-mode", "trust-remote-code": "trust-remote-code"}
    given = (option for option in flags.options if option.name in names and not option.is_negated)
    return [word for option in given for word in (f"--{names[option.name]}", *option.values)]


def goodput(result: Json) -> Any:
    return result.get("request_goodput", result.get("request_goodput:"))  # Version 0.10.0 has the colon.
