"""A cell as a benchmark is told it: arguments for `vllm bench serve`, or variables for SWEEP_BENCH_CMD."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from launcher import storage
from launcher.engines.vllm import benchmark
from launcher.plan.model import Plan
from launcher.sweep import prompts
from launcher.sweep.judge import objective
from launcher.sweep.spec import Cell, Spec


@dataclass(frozen=True)
class Load:
    spec: Spec
    cell: Cell
    seed: int
    requests: int
    folder: Path  # Files pass between us and the benchmark here.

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
        """Write a clean copy of the cell's prompts, where a container sees it too."""
        if self.spec.dataset and self.has_own_prompts:
            known = prompts.read(Path(self.spec.dataset.path))
            if storage.digest(known) != self.spec.dataset.digest:
                raise ValueError(f"{self.spec.dataset.path} has changed since the sweep began")
            chosen = random.Random(self.seed).sample(known, min(self.requests, len(known)))
            storage.write_text(self.sample, "".join(json.dumps({"prompt": p}) + "\n" for p in chosen), durable=False)

    def arguments(self, plan: Plan, url: str) -> list[str]:
        workload = benchmark.Workload(
            concurrency=self.cell.concurrency,
            requests=self.requests,
            request_rate=self.cell.request_rate,
            input_tokens=self.cell.input_tokens,
            output_tokens=self.output_tokens,
            shared_tokens=int(self.spec.cached_share * self.cell.input_tokens),
            seed=self.seed,
            limits=objective.request_limits(self.spec.objective),
            dataset=self.spec.dataset.name if self.spec.dataset else "",
            prompts=self.sample if self.has_own_prompts else None,
            salts_cache=self.spec.has_own_lengths,
        )
        tokenizer = benchmark.tokenizer_arguments(plan.ranks[0].flags, plan.kind.tokenizer_flag)
        return [*workload.arguments(url, plan.model, plan.served_name, self.result), *tokenizer, *self.spec.bench_args]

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
            "CACHED_SHARE": self.spec.cached_share or None,
            "OBJECTIVE": " ".join(map(str, self.spec.objective)) or None,
            "DATASET": dataset and (dataset.path or dataset.name),
        }
        return {f"SWEEP_{name}": str(value) for name, value in facts.items() if value is not None}
