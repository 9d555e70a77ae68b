"""Runs in the engine's interpreter, not ours: `vllm bench serve`, kept loaded between cells.

After the prelude's line, each line on stdin is {"arguments", "check", "own_prompts"}, and gets a line of JSON back.
A check stops once the data is loaded, and sends nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import sys
import time
import traceback
from types import SimpleNamespace
from typing import Any, NoReturn

from launcher.engines.in_engine.prelude import read_request
from launcher.engines.vllm.in_engine.parser import do_without_gpu, flexible_parser


class _Checked(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _read_prompts(dataset: Any) -> None:
    """vLLM's own reader needs pandas, which vLLM does not install."""
    with open(dataset.dataset_path, encoding="utf-8") as lines:
        dataset.data = [json.loads(line) for line in lines if line.strip()]


async def _is_up(*_: Any, **__: Any) -> Any:
    """vLLM 0.10 cannot skip its test request, which would put the first prompt in the prefix cache."""
    return SimpleNamespace(success=True)


def _send_key_by_default(serve: Any) -> None:
    """The benchmark asks /tokenize without the key, and would then skip aligning its prompts."""
    if (key := os.environ.get("OPENAI_API_KEY")) and (http := getattr(serve, "aiohttp", None)):
        http.ClientSession = functools.partial(http.ClientSession, headers={"Authorization": f"Bearer {key}"})


def _is_short(request: Any, output: Any) -> bool:
    """The benchmark counts a stream that an error event has cut as a success, with no tokens."""
    is_text = request.api_url.endswith("completions")
    return bool(is_text and output.success and (output.output_tokens or 0) < (request.output_len or 0))


class _Benchmark:
    def __init__(self) -> None:
        do_without_gpu()
        from vllm.benchmarks import datasets, serve

        self._serve, self._parser, self._get_samples = serve, flexible_parser(), serve.get_samples
        self._custom, self._own_reader = datasets.CustomDataset, datasets.CustomDataset.load_data
        _send_key_by_default(serve)
        serve.add_cli_args(self._parser)
        for flag in ("--extra-body", "--ready-check-timeout-sec"):
            with contextlib.suppress(argparse.ArgumentError):  # Only the oldest versions lack these options.
                self._parser.add_argument(flag, type=json.loads)
        vars(self._parser)["error"] = _refuse
        serve.get_samples, serve.wait_for_endpoint = self._samples, _is_up
        for backend, send in serve.ASYNC_REQUEST_FUNCS.items():
            serve.ASYNC_REQUEST_FUNCS[backend] = self._counted(send)

    def _samples(self, *given: Any, **named: Any) -> Any:
        samples = self._get_samples(*given, **named)
        self._reply["longest"] = max(sample.prompt_len + (sample.expected_output_len or 0) for sample in samples)
        if self._is_check:
            raise _Checked
        return samples

    def _counted(self, send: Any) -> Any:
        async def counted(request_func_input: Any, **named: Any) -> Any:
            request = request_func_input
            request.extra_body = {**(self._arguments.extra_body or {}), **(request.extra_body or {})}
            output = await send(request_func_input=request, **named)
            self._reply.update(sent=self._reply.get("sent", 0) + 1, ended=time.time())
            if _is_short(request, output):
                self._reply["short"] = self._reply.get("short", 0) + 1
            return output

        return counted

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        self._reply: dict[str, Any] = {}
        self._is_check = request["check"]
        self._custom.load_data = _read_prompts if request["own_prompts"] else self._own_reader
        self._arguments = self._parser.parse_args(request["arguments"])
        with contextlib.suppress(_Checked):
            self._serve.main(self._arguments)
        return self._reply


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    read_request()
    benchmark = _Benchmark()
    for line in sys.stdin:
        try:
            reply = benchmark.answer(json.loads(line))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = {"problem": f"{type(error).__name__}: {error}"}
        sys.stdout.flush()
        print(json.dumps(reply), file=replies)
    os._exit(0)


if __name__ == "__main__":
    main()
