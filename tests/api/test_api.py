import dataclasses
import signal

import httpx
import pytest
from harness import free_port

from launcher import api


@pytest.fixture
def here(machine, monkeypatch):
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    machine.config("a", f"PORT={free_port()}")
    return machine


def test_a_program_runs_a_set_up_in_silence(here, capfd):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    with api.serving("a", set={"FAKE_WORD": "hello"}) as run:
        answer = httpx.post(f"{run.url}/v1/completions", json={"max_tokens": 1}, trust_env=False)
        assert (run.state, answer.json()["choices"][0]["text"]) == ("ready", "hello")
        with api.serving("a", set={"FAKE_WORD": "hello"}) as again:
            assert (again.is_new, again.run_id) == (False, run.run_id)
        assert api.ensure("a") == ()
        assert api.restart().restarts == 1
        with pytest.raises(dataclasses.FrozenInstanceError):
            run.state = "failed"
    assert (api.status(), [past.state for past in api.runs()]) == ((), ["stopped"])
    assert capfd.readouterr() == ("", "")
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


def test_errors_carry_the_exit_code(here):
    def code(call, *arguments, **options):
        with pytest.raises(api.LaunchError) as caught:
            call(*arguments, **options)
        return caught.value.code

    assert [code(api.up, "absent"), code(api.stop, "a"), code(api.up, "a", set={"FAKE_FAILS": "no"})] == [2, 3, 1]
    assert api.hold("a", reason="driver", duration="1h").reason == "driver"
    assert code(api.ensure, "a") == 75
    assert [hold.name for hold in api.release("a").ended] == ["a"]


def test_show_and_check_take_python_values(here):
    plan = api.show("a", set={"MAX_NUM_SEQS": 8, "ENFORCE_EAGER": True, "LIMIT_MM_PER_PROMPT": {"image": 1}})
    assert '--enforce-eager --limit-mm-per-prompt {"image": 1} --max-num-seqs 8' in " ".join(plan.server.argv)
    checked = api.check("a", set={"MAX_NUM_SEQ": 8})
    assert (checked.ok, "Did you mean MAX_NUM_SEQS" in checked.findings[0].message) == (False, True)
