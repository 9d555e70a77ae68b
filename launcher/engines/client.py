"""Requests to a running engine."""

import importlib
import json
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.engines import metrics, probes, usage
from launcher.engines.interface import Engine, PauseSigns
from launcher.engines.metrics import Metrics, Ranks
from launcher.engines.probes import Answer, Probe
from launcher.engines.usage import Usage
from launcher.storage import Json

LARGEST_REPLY = 32 * 2**20
_OURS = "?launch-probe"  # This tells our requests from users' in the engine's log.
_TOKEN_WHEN_IDLE = 3.0
_REFUSED = (400, 404, 405, 422, 501)
_NO_SUCH_TASK = re.compile(r"does not support|\"detail\": ?\"Not Found\"")
_NAN = re.compile(r"not JSON compliant")


class ProbeFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TimedOut(ProbeFailed):
    pass


def preload() -> None:
    """Import what a request needs. A supervisor does so while its engine starts, and so delays neither."""
    for name in ("httpx", "httpcore", "prometheus_client.parser", "psutil"):
        importlib.import_module(name)


def fetch(method: str, url: str, timeout: float, **options: Any) -> tuple[int, str]:
    """Return the reply's status and text.

    httpx limits each read, which a reply that drips never reaches. So the client is also closed at the deadline.
    """
    import httpx

    path, body, deadline = "/" + url.partition("?")[0].split("/", 3)[-1], bytearray(), time.monotonic() + timeout
    # The peer is our own process, whose certificate need not name the address that we reach it on.
    with httpx.Client(trust_env=False, verify=False, timeout=timeout) as client:
        timer = threading.Timer(timeout, client.close)
        timer.daemon = True
        timer.start()
        try:
            with client.stream(method, url, **options) as reply:
                for chunk in reply.iter_bytes():
                    body += chunk
                    if len(body) > LARGEST_REPLY:
                        raise ProbeFailed(f"{path} answered with over {LARGEST_REPLY >> 20} MiB", reply.status_code)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, RuntimeError) as error:  # A closed client raises the last.
            if time.monotonic() >= deadline:
                raise TimedOut(f"{path} gave no answer in {timeout:g} s") from None
            raise ProbeFailed(f"{path}: {error}") from None
        finally:
            timer.cancel()
    return reply.status_code, body.decode(errors="replace")


class NoSuchTask(ProbeFailed):
    pass


class EngineClient:
    def __init__(
        self, engine: Engine, url: str, metrics_url: str, model: str, key: str = "", control_key: str = ""
    ) -> None:
        """`url` may be a router's; `metrics_url` is the engine's own."""
        self._engine, self.url, self._own_url, self._model = engine, url, metrics_url, model
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._own_headers = self._headers | (
            {engine.guard.control_header: control_key} if engine.guard and control_key else {}
        )
        self._sleep_paths = list(engine.sleep.state_paths if engine.sleep else ())
        self.kind: Probe | None = None  # The first answer settles the kind.
        self.own = Counter[str]()  # The engine counts our requests among its clients'.
        self.probes_answered = 0
        self.signs_of_life: tuple[str, ...] = metrics.PROGRESS

    @property
    def embeds(self) -> bool:
        """Return whether the model does something other than complete text."""
        return self.kind not in (None, probes.TEXT)

    @property
    def prompt_scoring(self) -> Json:
        return self._engine.prompt_scoring

    def _get(self, path: str, timeout: float) -> str:
        return _accepted(path, *fetch("GET", self._own_url + path, timeout, headers=self._own_headers))

    def scrape(self, timeout: float) -> tuple[Ranks, Usage | None]:
        """Return the metrics of each data-parallel rank, and what others than we have asked for."""
        text = self.metrics_text(timeout)
        ranks = metrics.parse(self._engine, text)
        return ranks, usage.without(usage.parse(self._engine, text, metrics.total(ranks)), self.own)

    def metrics_text(self, timeout: float) -> str:
        try:
            return self._get("/metrics", timeout)
        except ProbeFailed:
            return ""

    def metrics(self, timeout: float = 5) -> Metrics:
        """Return the metrics by our names, over all ranks. What the engine does not report is absent, never zero."""
        return metrics.total(metrics.parse(self._engine, self.metrics_text(timeout)))

    def adapters(self, timeout: float) -> tuple[str, ...] | None:
        """Return the LoRA adapters that it serves. None if it does not tell."""
        with suppress(ProbeFailed, ValueError, LookupError, TypeError, AttributeError):
            models = json.loads(self._get("/v1/models", timeout))["data"]
            return tuple(sorted(str(model["id"]) for model in models if model.get("parent")))
        return None

    def context_length(self, timeout: float) -> int | None:
        with suppress(ProbeFailed, ValueError, LookupError, TypeError):
            return int(json.loads(self._get("/v1/models", timeout))["data"][0]["max_model_len"])
        return None

    def is_alive(self, timeout: float) -> bool:
        """Return whether it is alive by the engine's own word, which a frozen one gives too."""
        with suppress(ProbeFailed):
            self._get(probes.HEALTH.path, timeout)
            return True
        return False

    def is_asleep(self, timeout: float) -> bool | None:
        """Return whether it is asleep or paused.

        None if it has no way to say so. The core answers this, so it may time out as a probe does.
        """
        if self._engine.pause:
            return self._is_paused(self._engine.pause, timeout)
        for path in list(self._sleep_paths):
            try:
                if re.search(rf'"{path[1:]}": ?true', self._get(path, timeout)):
                    return True
            except TimedOut:
                raise
            except ProbeFailed as failure:
                if failure.status not in _REFUSED:
                    return None
                self._sleep_paths.remove(path)
        return False if self._sleep_paths else None

    def _is_paused(self, signs: PauseSigns, timeout: float) -> bool:
        def status(path: str, seconds: float) -> int | None:
            with suppress(ProbeFailed):
                return fetch("GET", self._own_url + path, seconds, headers=self._own_headers)[0]
            return None

        if status(signs.ready_path, timeout) != 503 or status(signs.core_path, timeout) != 200:
            return False
        status(signs.healing_path, min(timeout, _TOKEN_WHEN_IDLE))
        return status(signs.ready_path, timeout) == 503

    def sleep(self, timeout: float) -> None:
        assert self._engine.sleep
        self._command(self._engine.sleep.sleep_path, timeout)

    def wake(self, timeout: float) -> None:
        assert self._engine.sleep
        self._command(self._engine.sleep.wake_path, timeout)

    def _command(self, path: str, timeout: float) -> None:
        _accepted(path, *fetch("POST", self._own_url + path, timeout, headers=self._own_headers))

    def complete(self, prompt: str | list[int], tokens: int, timeout: float, exactly: bool = False) -> Answer:
        """Return a greedy completion."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0} | ({"ignore_eos": True} if exactly else {})
        return self._ask(replace(probes.TEXT, body=probes.TEXT.body | body), timeout)

    def send(self, path: str, body: Json | None, timeout: float) -> tuple[int, str]:
        """Ask as a client does, and return the status and the text. Without a body, it is a GET."""
        if body is None:
            return fetch("GET", self.url + path + _OURS, timeout, headers=self._headers)
        return self._post(self.url, Probe(path, "", body), timeout, self._headers)

    @property
    def sample_request(self) -> str:
        return self.kind.path if self.kind and self.embeds else f"{probes.TEXT.path} {probes.SAMPLE_PROMPT!r}"

    def sample(self, timeout: float, rank: int | None = None) -> Answer:
        """Enough of an answer to tell whether it is garbage."""
        if self.embeds:
            return self.probe(timeout, rank)
        longer = {"prompt": probes.SAMPLE_PROMPT, "max_tokens": probes.SAMPLE_TOKENS, "ignore_eos": True}
        return self._ask(replace(probes.TEXT, body=probes.TEXT.body | longer), timeout, rank)

    def probe(self, timeout: float, rank: int | None = None) -> Answer:
        """Returns once the model itself has produced something."""
        answer = self._ask(self.kind, timeout, rank) if self.kind else self._find_kind(timeout)
        if answer.tokens < 1 and not answer.has_nan:
            raise ProbeFailed(f"{probes.TEXT.path} answered without a token", 200)
        self.probes_answered += 1
        return answer

    def _find_kind(self, timeout: float) -> Answer:
        refusals: list[ProbeFailed] = []
        for kind in (*probes.KINDS, probes.HEALTH):
            if kind is probes.HEALTH and not isinstance(refusals[0], NoSuchTask):
                break  # It is a text model, and something else is wrong.
            try:
                answer, self.kind = self._ask(kind, timeout), kind
                return answer
            except ProbeFailed as failure:
                if failure.status not in _REFUSED and not (refusals and failure.status == 200):
                    raise
                refusals.append(failure)
        raise refusals[0]

    def is_open(self, timeout: float) -> bool:
        """Return whether the engine itself takes a request that has no key."""
        kind = self.kind or probes.TEXT
        try:
            if kind is probes.HEALTH:
                return fetch("GET", self._own_url + "/v1/models", timeout)[0] == 200
            return self._post(self._own_url, kind, timeout, {})[0] == 200
        except ProbeFailed:
            return False

    def _post(self, url: str, probe: Probe, timeout: float, headers: dict[str, str]) -> tuple[int, str]:
        body = {"model": self._model, **probe.body}
        content = {"data": body, "files": probe.files} if probe.files else {"json": body}
        self.own["sent"] += 1
        status, text = fetch("POST", url + probe.path + _OURS, timeout, headers=headers, **content)
        self.own.update(usage.of_reply(text) if status < 400 else {"failed": 1})
        return status, text

    def _ask(self, probe: Probe, timeout: float, rank: int | None = None) -> Answer:
        if not probe.result:
            return Answer(self._get(probe.path, timeout), 1)
        is_routed = rank is not None and self._engine.rank_header and self.url == self._own_url
        headers = self._headers | ({self._engine.rank_header: str(rank)} if is_routed else {})
        status, text = self._post(self.url, probe, timeout, headers)
        if status != 200 and _NAN.search(text):
            return Answer(has_nan=True)
        _accepted(probe.path, status, text)
        if probe.path == probes.TEXT.path:
            return _completion(text)
        if not (value := re.search(rf'"{probe.result}":[\s\[]*(?:(null|NaN)|[-\d"])', text)):
            raise ProbeFailed(f"{probe.path} answered without a result: {text[:200]}", 200)
        return Answer(tokens=1, has_nan=bool(value[1]))


def _accepted(path: str, status: int, text: str) -> str:
    if status == 200 and re.match(r'\{\s*"(?:error": ?\{|object": ?"error")', text):
        status = 400  # vLLM up to 0.17 at least sends "The model does not support…" as a success.
    if status == 200:
        return text
    failure = NoSuchTask if status in (405, 501) or _NO_SUCH_TASK.search(text) else ProbeFailed
    raise failure(f"{path} answered {status}: {text[:200]}", status)


def _completion(text: str) -> Answer:
    try:
        reply: dict[str, Any] = json.loads(text)
        choice = reply["choices"][0]
        tokens = (reply.get("usage") or {}).get("completion_tokens", bool(choice["text"]))
        # After a prompt that ends in token 0, as an unknown word may, a poor model rightly repeats that.
        ids = () if (choice.get("prompt_token_ids") or [])[-1:] == [0] else choice.get("token_ids") or ()
        return Answer(str(choice["text"]), int(tokens), tuple(map(int, ids)))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ProbeFailed(f"{probes.TEXT.path} answered without a completion: {text[:200]}", 200) from None
