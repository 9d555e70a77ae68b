"""Real vLLM with two keys: every route that it lists, on its own port and through the door."""

import re

import httpx
import psutil

RUN = "vllm-door"
OPEN = {"/health", "/ping", "/metrics", "/version"}
SETTINGS = """\
API_KEY='first-key second-key'
VLLM_SERVER_DEV_MODE=1
VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
ENABLE_TOKENIZER_INFO_ENDPOINT=1
ADDITIONAL_CONFIG={"store":{"password":"open-sesame"}}
"""


def test_no_route_outside_the_open_list_answers_without_a_key(demo):
    with (demo.root / "configs/site.env").open("a") as site:
        site.write(SETTINGS)
    demo.launch(RUN, "--gpus", "none")
    status, log = demo.status(RUN), next(demo.state.glob("runs/*/engine.log")).read_text()
    own, door = status["replicas"][0]["url"], status["url"]
    routes = [
        (method, re.sub(r"\{.*?\}", "x", path))
        for path, methods in re.findall(r"Route: (\S+), Methods: (.*)", log)
        for method in methods.split(", ")
    ]
    assert {("POST", "/tokenize"), ("POST", "/invocations"), ("POST", "/sleep"), ("GET", "/docs")} <= set(routes)
    with httpx.Client(trust_env=False, timeout=120) as client:
        for url in (own, door):
            for headers in ({}, {"Authorization": "Bearer wrong-key"}):
                codes = {
                    route: client.request(route[0], url + route[1], headers=headers).status_code for route in routes
                }
                assert {path for (_, path), code in codes.items() if code not in (401, 403)} == OPEN
            assert client.get(f"{url}/metrics").status_code == 200
            for key in ("first-key", "second-key"):
                ask = {"json": {"prompt": "Paris is"}, "headers": {"Authorization": f"Bearer {key}"}}
                for path in ("/tokenize", "/v1/completions"):
                    assert client.post(url + path, **ask).status_code == 200
            preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
            assert client.options(f"{url}/v1/completions", headers=preflight).text == "Disallowed CORS origin"
    print(f"{len(routes)} routes")

    arguments = " ".join(psutil.Process(demo.pid(name=RUN)).cmdline())
    assert "'additional_config': {'store': {'password': '***********'}}" in log
    assert [secret for secret in ("open-sesame", "first-key", "second-key") if secret in arguments + log] == []
