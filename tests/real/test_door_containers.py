"""Replicas in containers, under real podman."""

from door_stories import engine_pid
from harness import is_alive
from test_containers import boxed, podman  # noqa: F401 - a fixture


def test_replicas_in_containers_change_and_recover_alone(machine, podman):  # noqa: F811
    podman.make_image("stock")
    boxed(machine, "LAUNCH_REPLICAS=2")
    machine.launch("a")
    machine.launch("restart")
    first, second = machine.status()["replicas"]
    podman("kill", f"launch-{first['run_id']}-engine")
    assert machine.word() == "stock"
    machine.reaches("ready", restarts=1)
    assert is_alive(engine_pid(second)) and len(podman("ps", "--quiet").split()) == 2
