"""From settings to each replica's Plan."""

import pytest
from door_parts import certificate
from harness import PROXY

from launcher.plan.replicas import can_overlap, replica

DOOR, TWO = "LAUNCH_DOOR=1", "LAUNCH_REPLICAS=2"
NODES = ("LAUNCH_NODES=127.0.0.1 127.0.0.2 127.0.0.3 127.0.0.4", "TENSOR_PARALLEL_SIZE=2", "LAUNCH_SSH_CMD=/bin/false")


@pytest.fixture
def whole(composed):
    def run(*lines, sets=(), may_fail=False):
        composition = composed("LAUNCH_DOOR_CMD=/bin/true", *lines, sets=sets, to_run=False)
        assert may_fail or not composition.findings.failed, composition.findings
        return composition.findings if may_fail else composition.plan

    return run


def option(program, name):
    assert program.argv.count(name) == 1
    return program.argv[program.argv.index(name) + 1]


def test_without_the_door_a_plan_is_its_own_replica(whole):
    plan = whole("LAUNCH_REPLICAS=1")
    assert (plan.door, replica(plan, 0), option(plan.server, "--port")) == (None, plan, "8000")


@pytest.mark.parametrize(
    "address", [("HOST=0.0.0.0", "PORT=9000"), ("LAUNCH_UNSET=PORT", "EXTRA_ARGS=--host=0.0.0.0 --port 9000")]
)
def test_the_door_has_the_address_and_engines_a_free_port_on_loopback(whole, address):
    plan = whole(TWO, "LAUNCH_DOOR_WAIT=90s", *address)
    one = replica(plan, 1)
    assert (plan.host, plan.port, plan.replicas, plan.door.wait) == ("0.0.0.0", 9000, 2, 90)
    assert (one.host, one.port, one.replicas, one.door) == ("127.0.0.1", 0, 1, plan.door)
    assert (option(one.server, "--host"), option(one.server, "--port")) == ("127.0.0.1", "${LAUNCH_PORT}")


def test_the_number_of_replicas_changes_none_of_them(whole):
    first, *others = (replica(whole(DOOR, PROXY, sets=[f"LAUNCH_REPLICAS={n}"]), 0) for n in (1, 2, 4))
    assert others == [first, first]


def test_a_replica_keeps_its_supervisors_secrets(whole):
    plan = whole(TWO, "LAUNCH_NOTIFY=json://127.0.0.1:1", "API_KEY=hunter2-key")
    assert replica(plan, 1).secrets == plan.secrets and len(plan.secrets) == 2


def test_named_gpus_are_divided_in_order_or_shared(whole):
    plan = whole(TWO, "TENSOR_PARALLEL_SIZE=2", "LAUNCH_GPUS=4-7", "SERVICE_D_CMD=/bin/true", "SERVICE_D_GPUS=1,0")
    shares = [[program.gpus.named for program in replica(plan, index).programs] for index in (0, 1)]
    assert shares == [[("1",), ("4", "5")], [("0",), ("6", "7")]]
    plan = whole(TWO, "LAUNCH_GPUS=3", "LAUNCH_GPU_SHARE=1", "GPU_MEMORY_UTILIZATION=0.4")
    assert replica(plan, 1).server.gpus.named == ("3",)


def test_nodes_are_divided_in_order_and_each_share_has_its_master(whole):
    services = ("SERVICE_A_CMD=/bin/true", "SERVICE_B_CMD=/bin/true", "SERVICE_B_AFTER=engine")
    own = ("LAUNCH_NODE_3_ENV_X=three", "LAUNCH_NODE_2_ENV_X_TOKEN=hidden", "LAUNCH_GPUS=5", "MASTER_PORT=25000")
    plan = whole(TWO, *NODES, *services, *own)
    first, second = replica(plan, 0), replica(plan, 1)
    assert [(p.name, p.node, p.after) for p in second.programs] == [
        ("a", "", ()),
        ("rank1", "127.0.0.4", ("a",)),
        ("engine", "127.0.0.3", ("a", "rank1")),
        ("b", "", ("engine",)),
    ]
    flags = [[option(rank, name) for name in ("--nnodes", "--node-rank", "--master-addr")] for rank in second.ranks]
    assert flags == [["2", "0", "127.0.0.3"], ["2", "1", "127.0.0.3"]]
    assert (first.host, second.host, second.ranks[1].env["X"]) == ("127.0.0.1", "127.0.0.3", "three")
    assert (first.secrets, [secret.program for secret in second.secrets]) == ((), ["engine"])
    assert {rank.gpus.named for rank in second.ranks} == {("5",)}


SHARED = [
    (("SERVICE_P_CMD=/bin/true --port 9100",), "port 9100 (SERVICE_P_CMD)"),
    (("SERVICE_P_CMD=/bin/true", "SERVICE_P_READY=http://127.0.0.1:9100/up"), "port 9100 (SERVICE_P_READY)"),
    (("MASTER_PORT=25000",), "port 25000 (MASTER_PORT)"),
    ((PROXY, "VLLM_DSPARK_REMOTE=tcp://127.0.0.1:18620"), "evict"),
]


@pytest.mark.parametrize(("lines", "words"), SHARED)
def test_what_exists_only_once_allows_neither_replicas_nor_an_overlap(whole, lines, words):
    assert not can_overlap(whole(DOOR, *lines))
    (error,) = (finding for finding in whole(TWO, *lines, may_fail=True) if finding.level == "error")
    assert words in error.message and error.where.startswith("configs/a.env:")


def test_a_successor_may_overlap_with_services_of_its_own(whole):
    assert can_overlap(whole(DOOR, PROXY)) and can_overlap(whole(TWO, PROXY, "LAUNCH_NODES=127.0.0.1 127.0.0.2"))
    assert not can_overlap(whole(TWO, *NODES))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ((DOOR, "LAUNCH_DOOR_CMD=no-such-haproxy"), "apt install haproxy"),
        ((TWO, "LAUNCH_GPUS=0,1,2"), "3 GPUs are named, but 2 replicas with 1 each need 2"),
        (("LAUNCH_REPLICAS=3", *NODES), "4 nodes (LAUNCH_NODES) do not divide among 3"),
        ((TWO, *NODES, "LAUNCH_MASTER_ADDR=127.0.0.1"), "master of its own"),
        (("LAUNCH_REPLICAS=0",), "from 1"),
        (("LAUNCH_REPLICAS=100000",), "at most 64"),
        ((DOOR, "LAUNCH_DOOR_WAIT=2d"), "at most a day"),
        ((DOOR, "LAUNCH_ROUTER_URL=http://127.0.0.1:1"), "pass the door by"),
        ((DOOR, "LAUNCH_IMAGE=x", "LAUNCH_CONTAINER_ARGS=--network bridge"), "--network host"),
        ((DOOR, "SSL_CERTFILE=/dev/null"), "cannot use /dev/null"),
        ((DOOR, "SSL_CERT_REQS=2"), "clients' certificates"),
        (("LAUNCH_DOOR_WAIT=1m",), "does nothing without"),
    ],
)
def test_mistakes_are_named_before_a_start(whole, lines, words):
    assert [finding.where[:14] for finding in whole(*lines, may_fail=True) if words in finding.message] == [
        "configs/a.env:"
    ]


def test_the_door_takes_the_engines_certificate(whole, machine):
    files = certificate(machine.folder)
    door = whole(sets=[DOOR, f"SSL_CERTFILE={files[0]}", f"SSL_KEYFILE={files[1]}"]).door
    assert [door.certificate, door.key_file] == files
