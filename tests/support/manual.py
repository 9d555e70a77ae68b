"""The manual's `console` blocks: their commands, run as written in one shell, and the output that they show.

In that output, `…` stands for anything. A command that shows none only has to succeed.
"""

import re
import subprocess
from dataclasses import dataclass

from harness import REPO

DOCS = REPO / "docs"
PAGES = [*(REPO / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")), *sorted(DOCS.rglob("*.md"))]
HOME = "/home/you"
_BLOCK = re.compile(r"^```console\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_STEP = re.compile(r"^\$ (.*<<'?EOF'?\n(?:.*\n)*?EOF|(?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_DIVIDER = "\x1e"
# These differ each time: run ids, dates, times of day, durations, sizes and pids.
_VARYING = re.compile(
    r"\d{8}-\d{6}-[0-9a-f]{7}|\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d(?: [A-Z]+)?|\b(?:\d+m)?[\d.]+ ?m?s\b|[\d.]+ GiB"
    r"|(?<=pid )\d+|(?<=engine )\d+"
)


@dataclass(frozen=True)
class Step:
    command: str
    shown: str

    def agrees_with(self, code, printed):
        if bool(code) != bool(re.search("^error: ", self.shown, re.MULTILINE)):
            return False
        lines = (re.escape(line).replace("…", ".*") + "\n" for line in _plain(self.shown))
        pattern = "".join("(?:.*\n)*" if line == ".*\n" else line for line in lines)
        return not self.shown or bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in _plain(printed))))


def _plain(text):
    return [" ".join(_VARYING.sub("#", line).split()) for line in text.splitlines() if line.strip()]


def steps_of(page):
    return [Step(*found) for block in _BLOCK.findall(page.read_text()) for found in _STEP.findall(block)]


def follow(steps, env, shell=("bash",)):
    """Fails with all steps that went otherwise than they say."""
    script = "".join(f"{step.command}\nprintf '{_DIVIDER}%s{_DIVIDER}' $?\n" for step in steps)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([*shell, "-o", "pipefail", "-c", script], env=env, cwd=env["HOME"], text=True, **streams)
    *results, _ = done.stdout.replace(env["HOME"], HOME).split(_DIVIDER)
    wrong = []
    for step, printed, code in zip(steps, results[::2], map(int, results[1::2]), strict=True):
        print(f"$ {step.command}\n{printed}", end="")
        if not step.agrees_with(code, printed):
            wrong.append(f"$ {step.command}\nThe page shows:\n{step.shown}It exited {code}, and printed:\n{printed}")
    assert not wrong, "\n".join(wrong)
