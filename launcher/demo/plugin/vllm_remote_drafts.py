"""A vLLM `custom_class` proposer that gets its drafts from the demo's proxy, and goes without while it is away."""

import json
import os
import socket
import time
from collections import Counter, deque
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")
FAILURES_TO_TRIP = 3
RETRY_SECONDS = 0.5
STATS_SECONDS = 1.0


class RemoteDrafts:
    def __init__(self, vllm_config: Any) -> None:
        endpoint = urlsplit(os.environ["VLLM_DSPARK_REMOTE"])
        self.address = (endpoint.hostname, endpoint.port or 0)
        self.timeout = int(os.environ.get("VLLM_DSPARK_REMOTE_TIMEOUT_MS") or 50) / 1000
        self.stats_file = os.environ.get("VLLM_DSPARK_REMOTE_STATS_FILE")
        self.depth: int = vllm_config.speculative_config.num_speculative_tokens
        self.longest: int = vllm_config.model_config.max_model_len
        self.link: socket.socket | None = None
        self.counters: Counter[str] = Counter()
        self.round_trips: deque[float] = deque(maxlen=256)
        self.rounds = self.failures = 0
        self.retry_at = self.stats_due = 0.0

    def load_model(self, model: Any) -> None:
        """The proxy has no weights to load."""

    def propose(
        self, sampled_token_ids: list[list[int]], num_tokens_no_spec: Any, token_ids_cpu: Any, slot_mappings: Any = None
    ) -> list[list[int]]:
        lengths = [int(num_tokens_no_spec[row]) if ids else 0 for row, ids in enumerate(sampled_token_ids)]
        drafts = self._round([token_ids_cpu[row, :length].tolist() for row, length in enumerate(lengths)])
        self._write_stats()
        return [tokens[: max(0, self.longest - length - 1)] for tokens, length in zip(drafts, lengths, strict=True)]

    def _round(self, contexts: list[list[int]]) -> list[list[int]]:
        self.rounds += 1
        started = time.monotonic()
        if started >= self.retry_at:
            try:
                drafts = self._ask(contexts)
            except (OSError, ValueError) as error:
                self._failed(error)
            else:
                if self.failures >= FAILURES_TO_TRIP:
                    logger.info("remote DSpark demo proxy is back")
                self.failures = 0
                self.counters["rounds_ok"] += 1
                self.round_trips.append(time.monotonic() - started)
                return drafts
        self.counters["fallback_target_only"] += 1
        return [[] for _ in contexts]

    def _ask(self, contexts: list[list[int]]) -> list[list[int]]:
        is_new = self.link is None
        self.link = self.link or socket.create_connection(self.address, self.timeout)
        self.link.sendall(json.dumps({"contexts": contexts, "depth": self.depth}).encode() + b"\n")
        with self.link.makefile("rb") as replies:
            drafts: list[list[int]] = json.loads(replies.readline())["drafts"]
        if is_new:
            self.counters["hellos"] += 1
        return drafts

    def _failed(self, error: Exception) -> None:
        if self.link:
            self.link.close()  # A late reply would be taken for the next round's.
        self.link = None
        self.failures += 1
        self.counters["rounds_failed"] += 1
        if self.failures == FAILURES_TO_TRIP:
            logger.warning("remote DSpark circuit breaker open: %s", error)
        if self.failures >= FAILURES_TO_TRIP:
            self.retry_at = time.monotonic() + RETRY_SECONDS

    def _write_stats(self) -> None:
        if not self.stats_file or time.monotonic() < self.stats_due:
            return
        self.stats_due = time.monotonic() + STATS_SECONDS
        latency = {"rtt_us": {"p50_us": round(median(self.round_trips or [0]) * 1e6)}}
        try:
            draft = Path(f"{self.stats_file}.{os.getpid()}")
            draft.write_text(json.dumps({"rounds": self.rounds, "counters": self.counters, "latency": latency}))
            draft.replace(self.stats_file)
        except OSError as error:
            logger.warning_once("cannot write %s: %s", self.stats_file, error.strerror)
