import math
import random

from harness import REPO

from launcher.engines import usage
from launcher.engines.registry import ENGINES
from launcher.engines.usage import Usage
from launcher.state.status import Shape
from launcher.verify.traffic import Meter

BOUNDS = (10, 20, 50, 100, 200, 500, 1000, math.inf)


def reading(requests=0, errors=0, lengths=()):
    prompts = {bound: sum(length <= bound for length in lengths) for bound in BOUNDS}
    return Usage(requests, errors, prompts, sum(lengths), 0, set())


def test_the_metrics_of_a_real_vllm():
    found = usage.parse(ENGINES["vllm"], (REPO / "tests/fixtures/metrics/gpu-drafting.txt").read_text(), {})
    assert (found.errors, found.prompts[math.inf]) == (0, found.requests)
    assert found.prompt_tokens > found.requests > 0
    assert min(found.totals["output_tokens"], found.totals["seconds"]) > 0


def test_the_shape_is_that_of_a_typical_request():
    def after(finished, seconds, in_flight):
        totals = {"finished": finished, "prompt_tokens": 1234 * finished, "output_tokens": 56 * finished}
        totals |= {"seconds": seconds, "cache_hits": 617 * finished, "cache_queries": 1234 * finished}
        return reading()._replace(totals=totals, in_flight=in_flight)

    meter = Meter(None)
    meter.begin(0, after(3, 3, 0))
    # The engine idles, has 16 requests at a reading, and then 16 throughout that no reading sees.
    for moment, usage_then in enumerate([*[after(3, 3, 0)] * 50, after(3, 3, 16), after(103, 163, 0)], 1):
        meter.see(10 * moment, usage_then)
    assert meter.traffic.shape == Shape(100, 1200, 56, 16, 0.5)


def test_a_refusal_that_is_meant_is_no_error():
    counts = {"200": 5, "400": 1, "401": 7, "429": 7, "500": 2}
    text = "".join(f'sglang:http_responses_total{{method="POST",status_code="{s}"}} {n}\n' for s, n in counts.items())
    assert usage.parse(ENGINES["sglang"], text, {})[:2] == (8, 3)
    shed = 'http_requests_total{method="POST",status="5xx"} 9\nvllm:admission_rejections_total{reason="queue"} 7\n'
    assert usage.parse(ENGINES["vllm"], shed, {})[:2] == (2, 2)


def test_the_longest_prompt_is_never_overstated():
    rng = random.Random(0)
    for _ in range(500):
        meter, lengths = Meter(None), [1999]
        meter.begin(0, reading(lengths=lengths))
        for moment in range(3):
            lengths += [rng.randint(1, 2 ** rng.randint(1, 11)) for _ in range(rng.randint(1, 4))]
            meter.see(moment, reading(lengths=lengths))
        longest = max(lengths[1:])
        assert max(bound for bound in (0, *BOUNDS) if bound < longest) < meter.traffic.longest_prompt <= longest


def test_slow_traffic_is_judged_over_minutes_and_old_errors_are_forgotten():
    meter = Meter(None)
    for count in range(11):
        meter.see(20 * count, reading(count, count))
    assert (meter.error_share, bool(meter.trouble)) == (1, True)
    for moment in range(210, 520, 10):
        meter.see(moment, reading(10, 10))
    assert (meter.error_share, meter.trouble, meter.traffic.errors) == (None, "", 10)
