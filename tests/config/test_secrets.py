"""What counts as a secret, and who gets one."""

import pytest

from launcher import storage
from launcher.config import secrets
from launcher.plan import recovery
from launcher.state import diff

SLACK, PAGER = "slack://T0001/B0002/tokenone", "pagerduty://tokentwo@route"
NOTIFY = f"LAUNCH_NOTIFY={SLACK} {PAGER}"


def test_notification_urls_are_for_the_supervisor_alone(composed):
    composition = composed(NOTIFY, f"# {NOTIFY}", "SERVICE_SIDE_CMD=sleep 1", "LAUNCH_NODES=gpu1", to_run=False)
    plan, values = composition.plan, composition.variables.secret_values
    assert not composition.findings.failed, composition.findings
    assert values == {"LAUNCH_NOTIFY": f"{SLACK} {PAGER}"} == recovery.secret_values(plan)
    assert "tokenone" not in storage.to_json([plan, composition.settings.redacted_layers()])
    assert [plan.secret_env(name, values) for name in ("", "engine", "side")] == [{}, {}, {}]
    assert plan.for_node(plan.server).secrets == ()
    assert "LAUNCH_NOTIFY" in plan.unset
    assert secrets.redact(f"cannot reach {PAGER}", values.values()) == "cannot reach <secret>"


def test_a_webhook_may_be_a_secret_but_a_command_may_not(composed):
    lines = ["_HOOK_SECRET=https://chat.test/tokenone", "LAUNCH_ON_EVENT=${_HOOK_SECRET}"]
    composition = composed(*lines)
    assert not composition.findings.failed, composition.findings
    assert composition.variables.secret_values == {"LAUNCH_ON_EVENT": "https://chat.test/tokenone"}
    assert "tokenone" not in storage.to_json(composition.plan)
    assert composed(lines[0], "LAUNCH_ON_EVENT=curl ${_HOOK_SECRET}").findings.failed


def test_lost_notification_urls_keep_no_engine_down(composed):
    assert recovery.secret_values(composed("", sets=[NOTIFY]).plan) == {"LAUNCH_NOTIFY": ""}


def test_an_rdma_address_is_no_secret(composed):
    plans = [composed(f"VLLM_ENGRAM_REMOTE=rdma://{host}:18600@10.0.0.1").plan for host in ("10.0.0.3", "10.0.0.4")]
    assert plans[0].secrets == ()
    differences = diff.compare(*(diff.plan_facts(plan, {}) for plan in plans))
    assert [difference.name for difference in differences] == ["VLLM_ENGRAM_REMOTE"]


@pytest.mark.parametrize("url", ["https://ops:hunter22@proxy:3128", "rdma://a:1@b,redis://:hunter22@cache"])
def test_a_password_in_another_url_still_is(composed, url):
    assert "hunter22" not in storage.to_json(composed(f"STORE={url}").plan)


def test_secrets_that_are_only_inherited_are_found():
    environ = {"WANDB_API_KEY": "abcdef123", "DATABASE_URL": "postgres://ops:hunter22@db/x", "HOME": "/home/ops"}
    text = secrets.redact(" ".join(environ.values()), secrets.in_environment(environ))
    assert text == "<secret> postgres://<secret>@db/x /home/ops"


def test_an_inherited_secret_reaches_no_log_or_evidence(machine):
    engine = machine.write("engine", '#!/bin/sh\necho "RuntimeError: wandb refused $WANDB_API_KEY"\nexit 1\n')
    engine.chmod(0o755)
    machine.config("a", f"LAUNCH_ENGINE_CMD={engine}")
    said = machine.launch("a", env={"WANDB_API_KEY": "hunter2-wandb"}, code=1).stderr
    stored = "".join(path.read_text() for path in machine.state.rglob("*") if path.is_file())
    assert "wandb refused" in stored
    assert "hunter2" not in said + stored
