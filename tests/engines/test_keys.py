"""The guard for API keys, and secrets that hide in other values. real/test_guard.py tries every route of vLLM's."""

import tarfile

import psutil
import pytest
from door_parts import needs_haproxy
from door_stories import Load, configure
from fake_nodes import FakeNodes
from harness import free_port
from standbys import standby_pid

COMPUTING = ("/score", "/rerank", "/pooling", "/classify", "/tokenize", "/invocations", "/adapters", "/not/yet/written")
PASSWORD = "open\\sesame'77"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def everything_stored(machine):
    return b"".join(path.read_bytes() for path in machine.state.rglob("*") if path.is_file()).decode(errors="replace")


def bundled(machine):
    machine.launch("incident", "a", "--out", "ticket.tar.gz")
    with tarfile.open(machine.folder / "ticket.tar.gz") as archive:
        return "".join(archive.extractfile(entry).read().decode() for entry in archive)


@pytest.mark.parametrize("line", ["", pytest.param("LAUNCH_DOOR=1", marks=needs_haproxy), "LAUNCH_USE=nodes"])
def test_only_the_open_paths_answer_without_one_of_the_keys(machine, line):
    FakeNodes(machine)
    machine.config("a", "API_KEY='old-key new-key'", "LAUNCH_MASTER_ADDR=127.0.0.1", line)
    machine.launch("a")
    url = machine.status()["url"]
    for path in COMPUTING:
        for headers in (None, bearer("old"), {"Authorization": "Bearer"}):
            assert machine.post(path, url=url, headers=headers).status_code == 401
    assert {machine.fetch(url + path).status_code for path in ("/health", "/metrics", "/version")} == {200}
    assert {machine.word(headers=bearer(key)) for key in ("old-key", "new-key")} == {"token"}
    assert not any("-key" in line for line in machine.command_lines())
    assert "old-key" not in everything_stored(machine)


@needs_haproxy
def test_a_key_is_rotated_with_no_failed_request(machine):
    port = free_port()

    def reload_with(keys, clients_key):
        configure(machine, "a", f"PORT={port}", "LAUNCH_REPLICAS=2", f"API_KEY='{keys}'")
        with Load(port, bearer(clients_key)) as load:
            machine.launch("restart", "--reload")
            assert not load.take()

    configure(machine, "a", f"PORT={port}", "LAUNCH_REPLICAS=2", "API_KEY=old-key")
    machine.launch("a")
    reload_with("old-key new-key", "old-key")
    reload_with("new-key", "new-key")
    assert machine.post(headers=bearer("old-key")).status_code == 401


@needs_haproxy
def test_only_the_launcher_steers_a_sleeping_pair(machine):
    machine.gpus({})
    machine.config("a", "LAUNCH_STANDBY=asleep", "LAUNCH_GPUS=0", "GPU_MEMORY_UTILIZATION=0.4")
    machine.launch("a")
    for pid in (standby_pid(machine, kind="asleep"), machine.pid()):
        argv = psutil.Process(pid).cmdline()
        url = f"http://127.0.0.1:{argv[argv.index('--port') + 1]}"
        assert {machine.post(path, url=url).status_code for path in ("/sleep", "/wake_up", "/collective_rpc")} == {403}
    machine.launch("restart")
    assert machine.word() == "token"


@pytest.mark.parametrize("key", ["${_NOT_SET}", "' '"])
def test_a_key_that_comes_out_empty_is_refused(composed, key):
    assert "leave the engine open" in " ".join(map(str, composed(f"API_KEY={key}").findings))


def test_an_export_that_would_lose_its_key_is_refused(machine):
    machine.config()
    assert "from your shell" in machine.launch("export", "systemd", "a", env={"VLLM_API_KEY": "k" * 9}, code=2).stderr


def test_secrets_under_other_names_and_inside_values_are_masked_everywhere(machine):
    transfer = '{"kv_connector":"Mine","kv_role":"kv_both","kv_connector_extra_config":{"password":"hunter2-json"}}'
    machine.config(
        "a", "OTEL_EXPORTER_OTLP_HEADERS='authorization=Bearer hunter2-otel'", "PGPASSWORD=hunter2-pg",
        "AZURE_STORAGE_CONNECTION_STRING='AccountName=a;AccountKey=hunter2-azure'", f"KV_TRANSFER_CONFIG={transfer}",
        f"LAUNCH_ON_EVENT=http://127.0.0.1:{free_port()}/hooks/hunter2-hook",
    )  # fmt: skip
    said = [machine.launch(*command) for command in (["a"], ["explain", "a"], ["show", "a"], ["runs", "a", "--json"])]
    facts = machine.facts()
    assert facts["env"]["PGPASSWORD"] == "hunter2-pg"
    assert "hunter2" not in " ".join(facts["argv"]) + "".join(one.stdout + one.stderr for one in said)
    with open(config := facts["argv"][facts["argv"].index("--config") + 1]) as file:
        assert "hunter2-json" in file.read()
    assert "hunter2" not in bundled(machine)
    machine.launch("stop")
    assert "hunter2" not in everything_stored(machine)
    with pytest.raises(FileNotFoundError):
        open(config).close()


def test_a_bundle_shows_only_what_is_known_to_be_harmless(machine):
    harmless = ("MAX_NUM_SEQS=1234", 'SPECULATIVE_CONFIG={"method":"ngram","num_speculative_tokens":5}')
    machine.config("a", *harmless, "ENV_PIN=4711x", "# the old one was swordfish")
    machine.launch("a")
    machine.launch("stop")
    lines = ("ENV_PIN=0815x", "ENV_LICENCE=swordfish-1", "FAKE_SAYS='my licence is swordfish-1'", "FAKE_FAILS=yes")
    machine.config("a", *harmless, *lines, 'ADDITIONAL_CONFIG={"login":"swordfish-2"}')
    machine.launch("a", code=1)
    text = bundled(machine)
    assert [word for word in ("swordfish", "4711x", "0815x") if word in text] == []
    assert [word for word in ("1234", "ngram", "ENV_LICENCE") if word not in text] == []


def test_a_password_is_masked_in_its_escaped_forms(machine):
    machine.config("a")
    logged = f"args: {PASSWORD!r} {[PASSWORD + chr(34)]!r} {PASSWORD.encode()!r}"
    machine.launch("a", env={"DB_PASSWORD": PASSWORD, "FAKE_SAYS": logged})
    machine.launch("stop")
    log = next(machine.state.glob("runs/*/engine.log")).read_text()
    assert ("args: " in log, "sesame" in log) == (True, False)
