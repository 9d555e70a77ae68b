"""A stand-in for ssh, whose hosts are all this machine: `ssh.py FOLDER [OPTIONS] -- HOST COMMAND`.

While FOLDER/HOST.down is there, the host cannot be reached. FOLDER/HOST.cut breaks a connection in the middle of the
next line that has the file's text in it, and is removed.
"""

import os
import select
import subprocess
import sys
from pathlib import Path

SSH_FAILED = 255


def fail(complaint):
    print(complaint, file=sys.stderr, flush=True)
    os._exit(SSH_FAILED)


def takes_cut(cut, line):
    try:
        if cut.read_bytes() not in line:
            return False
        cut.unlink()
    except FileNotFoundError:
        return False
    return True


def main(folder, *arguments):
    host, *command = arguments[arguments.index("--") + 1 :]
    down, cut = Path(folder, f"{host}.down"), Path(folder, f"{host}.cut")
    if "-G" in arguments:
        return print("hostname 127.0.0.1")
    if down.exists():
        fail(f"ssh: connect to host {host} port 22: Connection refused")
    remote = subprocess.Popen(["sh", "-c", f"exec {' '.join(command)}"], stdout=subprocess.PIPE, start_new_session=True)
    received = b""
    while not down.exists():
        if not select.select([remote.stdout], [], [], 0.1)[0]:
            continue
        if not (chunk := os.read(remote.stdout.fileno(), 2**16)):
            return remote.wait()
        *lines, received = (received + chunk).split(b"\n")
        for line in lines:
            is_cut = takes_cut(cut, line)
            sys.stdout.buffer.write(line[: len(line) // 2] if is_cut else line + b"\n")
            sys.stdout.flush()
            if is_cut:
                fail(f"Connection to {host} closed by remote host.")
    return fail(f"Timeout, server {host} not responding.")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
