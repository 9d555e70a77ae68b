"""A sweep on real vLLM. Its arms and its benchmark run in containers, with an overlay."""

import json

from test_containers import boxed_vllm, podman  # noqa: F401 - fixtures


def test_a_search_on_real_text_and_a_damaged_arm(demo, boxed_vllm):  # noqa: F811
    assert "not a vLLM 0.33.0 flag" in demo.launch("check", "vllm-real", "--set", "MAX_NUM_SEQ=1", code=2).stderr
    demo.write("profiles/damaged.env", 'HF_OVERRIDES={"rms_norm_eps":1.0}\n')
    prompts = (f"Name {count} rivers, and say where each one ends." for count in range(2, 6))
    demo.write("rivers.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    lines = [
        "SWEEP_ARMS=vllm-real vllm-real-damaged",
        "SWEEP_OBJECTIVE='p95_ttft_ms<=600000'",
        "SWEEP_CONCURRENCY=1-4",
        "SWEEP_DATASET=rivers.jsonl",
        "SWEEP_OUTPUT_TOKENS=8",
        "SWEEP_PROMPTS=1",
        "SWEEP_ROUNDS=1",
        "DTYPE=float32",  # Most CPUs prefill much faster in it.
    ]
    demo.write("configs/sweeps/s.env", "\n".join(lines))
    report = demo.json("sweep", "s", code=1)
    found = [(row["arm"], row["concurrency"]) for row in report["capacity"]]
    assert found == [("vllm-real", 4), ("vllm-real-damaged", 4)]
    assert "Initializing a patched engine" in demo.launch("logs", report["cells"][0]["run_id"], "-n", "0").stdout
    for cell in report["cells"]:
        metrics = cell["metrics"]
        assert cell["input_tokens"] == metrics["total_input_tokens"] / cell["concurrency"]
        assert metrics["goodput"] == metrics["request_throughput"]
    control, damaged = report["quality"]
    assert control["tokens"] > 2000
    assert 1 < control["perplexity"] < 50
    assert (damaged["verdict"], damaged["change"] > 0.02, "known answers" in damaged["reason"]) == (
        "failed",
        True,
        True,
    )
