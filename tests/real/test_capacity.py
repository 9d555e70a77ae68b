import json


def test_a_search_on_real_text_and_a_damaged_arm(demo):
    demo.write("profiles/damaged.env", 'HF_OVERRIDES={"rms_norm_eps":1.0}\n')
    prompts = (f"Name {count} rivers, and say where each one ends." for count in range(2, 6))
    demo.write("rivers.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    lines = [
        "SWEEP_ARMS=vllm vllm-damaged",
        "SWEEP_OBJECTIVE='p95_ttft_ms<=600000'",
        "SWEEP_CONCURRENCY=1-4",
        "SWEEP_DATASET=rivers.jsonl",
        "SWEEP_OUTPUT_TOKENS=8",
        "SWEEP_PROMPTS=1",
        "SWEEP_ROUNDS=1",
    ]
    demo.write("configs/sweeps/s.env", "\n".join(lines))
    report = demo.json("sweep", "s", code=0)
    assert [(row["arm"], row["concurrency"]) for row in report["capacity"]] == [("vllm", 4), ("vllm-damaged", 4)]
    for cell in report["cells"]:
        metrics = cell["metrics"]
        assert cell["input_tokens"] == metrics["total_input_tokens"] / cell["concurrency"]
        assert metrics["goodput"] == metrics["request_throughput"]
    control, damaged = report["quality"]
    assert control["tokens"] > 2000
    assert 1 < control["perplexity"] < 50
    assert damaged["verdict"] == "failed"
