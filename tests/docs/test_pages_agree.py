"""The manual against the code. tests/real runs its commands."""

import ast
import re

import pytest
import typer
from harness import REPO
from manual import DOCS, PAGES, Step, steps_of

from launcher import api
from launcher.cli.app import build
from launcher.plan import options
from launcher.plan.model import Policy
from launcher.state.status import State
from launcher.units import seconds

REFERENCE = DOCS / "reference"
OF_EVERY_SET_UP = {"--root", "--site", "--set", "--gpus"}


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Those within the project, each as a file and a heading's anchor."""
    targets = (target.partition("#") for target in re.findall(r"\]\((?!https:)(.*?)\)", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows(page):
    """The cells of the table rows that begin with code."""
    return [line.strip("| ").split(" | ") for line in (REFERENCE / page).read_text().splitlines() if line[:3] == "| `"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()


@pytest.mark.parametrize("page", [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*"))], ids=lambda page: page.stem)
def test_a_command_that_no_test_runs_says_so(page):
    text = page.read_text()
    assert steps_of(page)
    assert len(re.findall(r"^```(?!console$)\w+", text, re.MULTILINE)) == " ".join(text.split()).count("no test runs")


def test_the_list_of_commands_is_the_parsers():
    def commands(group, words=()):
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                yield from commands(command, (name,))
            else:
                own = {parameter.opts[0] for parameter in command.params if parameter.opts[0].startswith("--")}
                yield " ".join((*words, name)), own - OF_EVERY_SET_UP

    cells = (re.match(r"`([a-z ]*[a-z]).*?` \|(.*?)\|", " | ".join(row)) for row in rows("commands.md"))
    listed = {cell[1]: set(re.findall(r"--[\w-]+", cell[2])) for cell in cells}
    assert listed == dict(commands(typer.main.get_command(build())))


def test_the_list_of_settings_is_the_launchers():
    listed = {key: row for row in rows("settings.md") for key in re.findall(r"`((?:LAUNCH|SWEEP)_\w+)`", row[0])}
    assert listed.keys() == set(options.KEYS)
    for name, default in vars(Policy()).items():
        if default and name not in ("log_max", "drain_timeout") and isinstance(default, int | float):
            assert seconds(listed[f"LAUNCH_{name.upper()}"][1].strip("`")) == default, name


def test_the_states_and_the_python_functions_are_listed():
    assert {state for row in rows("states.md") for state in re.findall(r"`(\w+)`", row[0])} == set(State)
    functions = {name for row in rows("python.md") for name in re.findall(r"`(\w+)\(", row[0])}
    assert functions == set(filter(str.islower, api.__all__))


def test_the_runbook_quotes_the_products_own_words():
    trees = (ast.parse(path.read_text()) for path in REPO.glob("launcher/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))

    def is_said(words):
        """A message may be put together from two texts."""
        return words in texts or any(words[:at] in texts and words[at:] in texts for at in range(8, len(words) - 6))

    headings = " ".join(re.findall(r"^### .*", (DOCS / "runbook.md").read_text(), re.MULTILINE))
    quoted = [part.strip() for quote in re.findall(r'"(.*?)"', headings) for part in re.split(r"\d+|…", quote)]
    assert len(quoted) > 20
    assert [part for part in quoted if not is_said(part)] == []


@pytest.mark.parametrize(
    ("shown", "code", "printed", "agrees"),
    [
        ("a is ready after 41s\n", 0, "a is ready after 1m02s\n", True),
        ("…\nport … is open\n", 0, "one\ntwo\nport 80 is open\n", True),
        ("200\n", 0, "401\n", False),
        ("ready\n", 0, "ready\nwarning: more\n", False),
        ("", 1, "", False),
        ("error: no\n", 0, "error: no\n", False),
    ],
)
def test_output_that_differs_from_the_page_is_noticed(shown, code, printed, agrees):
    assert Step("", shown).agrees_with(code, printed) == agrees
