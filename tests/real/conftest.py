"""Real parts on one machine, all on loopback. `scripts/test --real` installs them, and needs root."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import REPO, Machine, free_port, until

from launcher.host import ports
from launcher.plan.machine import demo_dir

CLONE_NEWNET = 0x40000000


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.real)
            item.add_marker(pytest.mark.timeout(1800))
            if "make_demo" in item.fixturenames:
                item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def make_demo(tmp_path_factory):
    """Gives a machine the shipped configs on real vLLM, which is asked for its flags only once."""
    caches = {name: tmp_path_factory.mktemp(name) for name in ("engines", "fingerprints")}

    def make(machine):
        machine.launch("init", machine.root)
        with (machine.root / "configs/site.env").open("a") as site:
            site.write(f"LAUNCH_USE=sites/demo\nPORT={free_port()}\nLAUNCH_HEALTH_INTERVAL=1\n")
        machine.state.mkdir(0o700)
        for name, cache in caches.items():
            (machine.state / name).symlink_to(cache)
        machine.write("profiles/small.env", "KV_CACHE_MEMORY_BYTES=512M\n")
        return machine

    return make


@pytest.fixture
def demo(machine, make_demo):
    return make_demo(machine)


@pytest.fixture(scope="module")
def shared_demo(tmp_path_factory, make_demo):
    """One machine for all tests of a file, since each start of vLLM takes most of a minute."""
    with Machine(tmp_path_factory.mktemp("shared"), forks=True) as machine:
        yield make_demo(machine)


@pytest.fixture
def patched_core(demo):
    """Writes core.py, which logs "Initializing a patched engine". Returns the file of vLLM's that it stands for."""
    target = "vllm/v1/engine/core.py"
    source = next(demo_dir().glob(f"lib/*/site-packages/{target}")).read_text()
    demo.write("core.py", source.replace("Initializing a V1 LLM engine", "Initializing a patched engine"))
    return target


@pytest.fixture
def private_network():
    """The test and all that it starts have only a loopback device, for programs that listen on every address."""
    libc = ctypes.CDLL(None)
    with open("/proc/self/ns/net") as outside:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            # Name lookups that ask for a configured address do not count 127.0.0.1.
            subprocess.run(["sh", "-ec", "ip link set lo up; ip address add 127.0.0.2/8 dev lo"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def offline_demo(private_network, tmp_path, make_demo):
    """What SGLang and the transfer libraries open on every address stays inside."""
    with Machine(tmp_path) as machine:
        machine.env["HF_HUB_OFFLINE"] = "1"
        yield make_demo(machine)
        machine.launch("stop", "--all", "--now")
        assert [link for link in psutil.net_connections() if link.status == psutil.CONN_LISTEN] == []


class Sshd:
    def __init__(self, folder, name):
        self.port, self._folder, self._config = free_port(), folder, folder / f"{name}.conf"
        self.start()

    def start(self, **variables):
        # A login is made for each request, so it has a cheap key exchange, and a home without a slow .bashrc.
        env = " ".join(f"{name}={value}" for name, value in {"HOME": self._folder, **variables}.items())
        self._config.write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {self._folder}/key\n"
            f"AuthorizedKeysFile {self._folder}/key.pub\n"
            "StrictModes no\nPidFile none\nUsePAM yes\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"KexAlgorithms curve25519-sha256\nSetEnv {env}\n"
        )
        os.makedirs("/run/sshd", exist_ok=True)
        self.process = subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", self._config])
        until(lambda: ports.accepts("127.0.0.1", self.port))

    def drop_connections(self):
        for session in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "sshd" in session.exe():
                    session.kill()

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            self.drop_connections()
            self.process.kill()
            self.process.wait()


@pytest.fixture
def nodes(machine):
    """node0 and node1, and the profile `nodes` that uses them."""
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", machine.folder / "key"], check=True)
    servers = {name: Sshd(machine.folder, name) for name in ("node0", "node1")}
    hosts = "".join(f"Host {name}\n Port {server.port}\n" for name, server in servers.items())
    common = (
        f"HostName 127.0.0.1\nIdentityFile {machine.folder}/key\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null"
    )
    config = machine.write("ssh_config", f"{hosts}Host *\n{common}\nLogLevel ERROR\n")
    env = " ".join(f"{name}={value}" for name, value in machine.env.items() if name != "PATH")
    settings = f"LAUNCH_SSH_CMD=ssh -F {config}\nLAUNCH_NODE_PYTHON='env {env} {sys.executable}'\n"
    machine.write("profiles/ssh.env", settings)
    machine.write("profiles/nodes.env", "LAUNCH_USE=ssh\nLAUNCH_NODES=node0 node1\nTENSOR_PARALLEL_SIZE=2\n")
    yield servers
    try:
        machine.launch("stop", "--all", "--now")
    finally:
        for server in servers.values():
            server.stop()


@pytest.fixture(scope="session")
def uv():
    def run(*arguments):
        command = [Path(sys.executable).with_name("uv"), "--quiet", *arguments]
        subprocess.run(command, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1", "UV_LINK_MODE": "copy"})

    return run


@pytest.fixture(scope="session")
def install_wheel(uv):
    """Returns the `launch` command from a built wheel, outside the checkout, where any user can run it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        uv("build", "--wheel", "--out-dir", folder, REPO)
        (wheel,) = Path(folder).glob("*.whl")

        def install(extra=""):
            uv("venv", "--python", "/usr/bin/python3", environment := f"{folder}/venv{extra}")
            wanted = f"{wheel}[{extra}]" if extra else wheel
            uv("pip", "install", "--compile-bytecode", "--python", environment, wanted)
            return Path(environment, "bin/launch")

        yield install


@pytest.fixture(scope="session")
def installed(install_wheel):
    return install_wheel()
