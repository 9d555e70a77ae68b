"""Requests to a running engine."""

import re
from typing import Any

import httpx

from launcher.engines.kinds import Engine

Metrics = dict[str, float]
_NO_SUCH_TASK = (400, 404, 405, 501)


class ProbeFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def client() -> httpx.Client:
    # The peer is our own process, whose certificate need not name the address that we reach it on.
    # Without keep-alive, no probe fails on a connection that the server has just closed.
    return httpx.Client(trust_env=False, verify=False, limits=httpx.Limits(max_keepalive_connections=0))


class Api:
    def __init__(self, engine: Engine, url: str, metrics_url: str, model: str, key: str = "") -> None:
        self._engine, self._url, self._model = engine, url, model
        self._metrics_url = metrics_url
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        names = "|".join(map(re.escape, engine.metrics.values()))
        self._sample = re.compile(rf"\n({names})(?:\{{.*\}})? +([-+\d.eE]+)")
        self._client = client()
        self.embeds = False

    def _request(self, path: str, timeout: float, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            method, url = ("POST", self._url) if body else ("GET", self._metrics_url)
            response = self._client.request(method, url + path, json=body, headers=self._headers, timeout=timeout)
        except httpx.TimeoutException:
            raise ProbeFailed(f"{path} gave no answer in {timeout:g} s") from None
        except httpx.HTTPError as error:
            raise ProbeFailed(f"{path}: {error}") from None
        if response.status_code != 200:
            raise ProbeFailed(f"{path} answered {response.status_code}: {response.text[:200]}", response.status_code)
        return response

    def metrics(self, timeout: float = 5) -> Metrics:
        """By our names, summed over labels. What the engine does not report is absent, never zero."""
        try:
            text = self._request("/metrics", timeout).text
        except ProbeFailed:
            return {}
        sums: Metrics = {}
        for name, value in self._sample.findall("\n" + text):
            sums[name] = sums.get(name, 0) + float(value)
        return {ours: sums[theirs] for ours, theirs in self._engine.metrics.items() if theirs in sums}

    def complete(self, prompt: str, tokens: int, timeout: float, exactly: bool = False) -> tuple[str, int]:
        """A greedy completion and its length in tokens."""
        body = {"model": self._model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        response = self._request("/v1/completions", timeout, body | ({"ignore_eos": True} if exactly else {}))
        try:
            answer = response.json()
            text = answer["choices"][0]["text"]
            return text, (answer.get("usage") or {}).get("completion_tokens", int(bool(text)))
        except (ValueError, LookupError, TypeError):
            raise ProbeFailed(f"/v1/completions answered without a completion: {response.text[:200]}", 200) from None

    def probe(self, timeout: float) -> None:
        """Returns once the model itself has produced something."""
        if self.embeds:
            return self._embed(timeout)
        try:
            if self.complete("Hello", 1, timeout)[1] < 1:
                raise ProbeFailed("/v1/completions answered without a token", 200)
        except ProbeFailed as failure:
            if failure.status not in _NO_SUCH_TASK:
                raise
            try:
                self._embed(timeout)
            except ProbeFailed:
                raise failure from None
            self.embeds = True
        return None

    def _embed(self, timeout: float) -> None:
        response = self._request("/v1/embeddings", timeout, {"model": self._model, "input": "Hello"})
        if not re.search(r'"embedding":\s*\[\s*[-\d]', response.text):
            raise ProbeFailed("/v1/embeddings answered without an embedding", 200)
