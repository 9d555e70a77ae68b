"""Its requests are real, and its timings are a model: each client adds 1000 / FAKE_SPEED ms to the first token."""

import asyncio
import json
import os
import urllib.request
from types import SimpleNamespace

from vllm.benchmarks.datasets import get_samples

send = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


async def complete(request_func_input, session=None):
    request = request_func_input
    body = {"prompt": request.prompt, "max_tokens": request.output_len, **(request.extra_body or {})}
    key = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}"}
    reply = json.load(send(urllib.request.Request(request.api_url, json.dumps(body).encode(), key)))
    return SimpleNamespace(success=True, body=body, output_tokens=reply["usage"]["completion_tokens"])


ASYNC_REQUEST_FUNCS = {"openai": complete}


async def wait_for_endpoint(request_func, test_input, session, timeout_seconds):
    return await request_func(request_func_input=test_input) if timeout_seconds else SimpleNamespace(success=False)


def add_cli_args(parser):
    texts = "base-url model served-model-name tokenizer dataset-path result-filename temperature request-rate"
    for name in (*texts.split(), "percentile-metrics", "metric-percentiles"):
        parser.add_argument(f"--{name}")
    counts = "random-input-len random-output-len custom-output-len max-concurrency num-prompts seed num-warmups"
    for name in (*counts.split(), "random-prefix-len", "ready-check-timeout-sec"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("ignore-eos", "disable-tqdm", "save-result"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--dataset-name", choices=["random", "custom"])
    parser.add_argument("--goodput", nargs="+")


async def benchmark(args, samples):
    url, request_func = f"{args.base_url}/v1/completions", ASYNC_REQUEST_FUNCS["openai"]
    inputs = [
        SimpleNamespace(api_url=url, prompt=sample.prompt, output_len=sample.expected_output_len, extra_body=None)
        for sample in samples
    ]
    if not (await wait_for_endpoint(request_func, inputs[0], None, args.ready_check_timeout_sec)).success:
        raise ValueError("Initial test run failed")
    return [(await request_func(request_func_input=one)).body for one in inputs[:1] * args.num_warmups + inputs]


def main(args):
    samples = get_samples(args, None)
    bodies = asyncio.run(benchmark(args, samples))
    with open(os.environ["FAKE_BENCH_LOG"], "a") as log:
        print(json.dumps(vars(args) | {"bodies": bodies}), file=log)
    engine = json.load(send(f"{args.base_url}/facts"))["env"]
    speed, clients = float(engine.get("FAKE_SPEED", 100)), args.max_concurrency
    first_token = clients * 1000 / speed
    limits = dict(pair.split(":") for pair in args.goodput or ())
    result = {
        "num_prompts": len(samples),
        "completed": 0 if clients > int(engine.get("FAKE_MOST_CLIENTS", clients)) else len(samples),
        "duration": 1.0,
        "total_input_tokens": sum(sample.prompt_len for sample in samples),
        "total_output_tokens": sum(sample.expected_output_len for sample in samples),
        "output_throughput": speed * clients**0.5,
        "request_goodput": len(samples) * (first_token <= float(limits["ttft"])) if limits else None,
        "median_tpot_ms": first_token**0.5,
    }
    for percentile in ("median", *(f"p{number}" for number in args.metric_percentiles.split(","))):
        result[f"{percentile}_ttft_ms"] = first_token
    with open(args.result_filename, "w") as file:
        json.dump(result, file)
