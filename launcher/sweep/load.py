"""A cell as a benchmark is told it: arguments for `vllm bench serve`, or variables for SWEEP_BENCH_CMD."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from launcher import storage
from launcher.plan.arguments import group_options
from launcher.plan.model import Plan
from launcher.sweep import objective, prompts
from launcher.sweep.spec import Cell, Spec

_PERCENTILES = ("--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "90,95,99")
_WITH_OWN_OUTPUT_FLAG = ("custom", "sharegpt", "sonnet", "hf", "spec_bench", "speed_bench", "prefix_repetition")
_FROM_THE_ENGINE = {
    "--tokenizer": "--tokenizer",
    "--tokenizer-path": "--tokenizer",  # SGLang's
    "--tokenizer-mode": "--tokenizer-mode",
    "--trust-remote-code": "--trust-remote-code",
}


@dataclass(frozen=True)
class Load:
    spec: Spec
    cell: Cell
    seed: int
    requests: int
    folder: Path  # for the files that pass between us and the benchmark

    @property
    def result(self) -> Path:
        return self.folder / "result.json"

    @property
    def sample(self) -> Path:
        return self.folder / "prompts.jsonl"

    @property
    def has_own_prompts(self) -> bool:
        return bool(self.spec.dataset and self.spec.dataset.path)

    @property
    def output_tokens(self) -> int:
        return self.cell.output_tokens or self.spec.output_tokens

    def write_sample(self) -> None:
        """A clean copy of the cell's prompts, where a container sees it too."""
        if self.spec.dataset and self.has_own_prompts:
            known = prompts.read(Path(self.spec.dataset.path))
            if storage.digest(known) != self.spec.dataset.digest:
                raise ValueError(f"{self.spec.dataset.path} has changed since the sweep began")
            chosen = random.Random(self.seed).sample(known, min(self.requests, len(known)))
            storage.write_text(self.sample, "".join(json.dumps({"prompt": p}) + "\n" for p in chosen), durable=False)

    def arguments(self, plan: Plan, url: str) -> list[str]:
        options = {
            "base-url": url,
            "model": plan.model,
            "served-model-name": plan.served_name,
            **self._data(),
            "max-concurrency": self.cell.concurrency,
            "num-prompts": self.requests,
            **({"request-rate": self.cell.request_rate} if self.cell.request_rate else {}),
            "seed": self.seed,
            "temperature": 0,
            "ready-check-timeout-sec": 0,
            "result-filename": self.result,
        }
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        words += ["--ignore-eos", "--disable-tqdm", "--save-result", *(["--insecure"] if plan.tls else [])]
        for option, values in group_options(list(plan.ranks[0].argv)):
            if option in _FROM_THE_ENGINE:
                words += [_FROM_THE_ENGINE[option], *values]
        if limits := objective.request_limits(self.spec.objective):
            words += ["--goodput", *(f"{latency}:{limit}" for latency, limit in limits.items())]
        return [*words, *_PERCENTILES, *self.spec.bench_args]

    def _data(self) -> dict[str, object]:
        options: dict[str, object] = {"dataset-name": "random", "random-output-len": self.output_tokens}
        if self.cell.input_tokens:
            options["random-input-len"] = self.cell.input_tokens
        if self.spec.has_own_lengths:  # real prompts recur, and one cell must not be served from another's cache
            options["extra-body"] = json.dumps({"cache_salt": str(self.seed)})
        if dataset := self.spec.dataset:
            options["dataset-name"] = name = "custom" if dataset.path else dataset.name
            options |= {"dataset-path": self.sample} if dataset.path else {}
            if name in _WITH_OWN_OUTPUT_FLAG:
                options[f"{name.replace('_', '-')}-output-len"] = self.output_tokens
        return options

    def variables(self) -> dict[str, str]:
        dataset = self.spec.dataset
        facts = {
            "ARM": self.cell.arm,
            "ROUND": self.cell.round,
            "CONCURRENCY": self.cell.concurrency,
            "INPUT_TOKENS": self.cell.input_tokens,
            "OUTPUT_TOKENS": self.output_tokens,
            "PROMPTS": self.spec.prompts,
            "SEED": self.seed,
            "RESULT": self.result,
            "REQUEST_RATE": self.cell.request_rate and f"{self.cell.request_rate:g}",
            "OBJECTIVE": " ".join(map(str, self.spec.objective)) or None,
            "DATASET": dataset and (dataset.path or dataset.name),
        }
        return {f"SWEEP_{name}": str(value) for name, value in facts.items() if value is not None}
