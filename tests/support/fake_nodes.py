"""Nodes for the quick suite: this machine, behind the stand-in ssh."""

import sys

from harness import STANDIN


class FakeNodes:
    """Writes the profile `ssh`, and `nodes`, which puts a rank on node0 and one on node1."""

    def __init__(self, machine):
        self._folder = machine.folder
        self.command = f"{sys.executable} -S {STANDIN / 'ssh.py'} {machine.folder}"
        machine.write("profiles/ssh.env", f"LAUNCH_SSH_CMD={self.command}\nLAUNCH_NODE_PYTHON={sys.executable}\n")
        machine.write("profiles/nodes.env", "LAUNCH_USE=ssh\nLAUNCH_NODES=node0 node1\nTENSOR_PARALLEL_SIZE=2\n")

    def disconnect(self, node):
        (self._folder / f"{node}.down").touch()

    def connect(self, node):
        (self._folder / f"{node}.down").unlink()

    def cut_reply(self, node, saying=""):
        """Break the connection half-way through the next reply with this text. Returns whether that has happened."""
        draft = self._folder / "cut"
        draft.write_text(saying)
        cut = draft.replace(self._folder / f"{node}.cut")
        return lambda: not cut.exists()
