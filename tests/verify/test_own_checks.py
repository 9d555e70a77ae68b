import pytest

from launcher.plan.model import CHAT, OwnCheck

GOOD = "- name: greets\n  body: {messages: [{role: user, content: Wie geht es Jürgen?}]}\n  expect: (?i)hallo\n"
CHECK = OwnCheck("greets", CHAT, {"messages": [{"role": "user", "content": "Wie geht es Jürgen?"}]}, "(?i)hallo")
BOMB = "- name: x\n  expect: x\n  body:\n    a0: &a0 [x]\n" + "".join(
    f"    a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def read(machine, composed, raw):
    machine.write("checks.yaml", "").write_bytes(raw.encode() if isinstance(raw, str) else raw)
    return composed("LAUNCH_VERIFY=checks.yaml")


@pytest.mark.parametrize(
    "raw",
    [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n"), f"---\n# ours\n{GOOD}\n\n", GOOD.replace("(?i)", "|\n    (?i)")],
    ids=["clean", "Windows", "comments", "block"],
)
def test_a_file_as_people_save_it(machine, composed, raw):
    found = read(machine, composed, raw)
    assert (found.plan.checks, found.findings.failed) == ((CHECK,), False)


@pytest.mark.parametrize("text", ["042", "no", "1.10"])
def test_a_pattern_stays_as_it_is_written(machine, composed, text):
    assert read(machine, composed, GOOD.replace("(?i)hallo", text)).plan.checks[0].expect == text


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("", ":1: expected a list of checks"),
        ("name: greets\n", ":1: expected a list of checks"),
        (GOOD + "- just text\n", ":4: expected a check"),
        (GOOD + GOOD, ":4: an earlier check is also called 'greets'"),
        (GOOD + "  name: another\n", ":4: this check has name twice"),
        (GOOD.replace("expect", "expcet"), ":3: a check has only name, path, body, expect. Did you mean expect?"),
        (GOOD.replace("(?i)hallo", "(hallo"), ":3: not a regular expression"),
        (GOOD.replace("(?i)hallo", "[0-9]"), ":3: expect has to be text; put it in 'quotes'"),
        (GOOD.replace("(?i)hallo", ""), ":3: expect has to be text"),
        (GOOD.replace("  expect", "\texpect"), ":3: not YAML"),
        (GOOD + "  path: http://127.0.0.1/v1/completions\n", ":4: expected a path on the engine"),
        ("- {name: greets, expect: x}", ":1: this check has no body"),
        (GOOD.encode("cp1252"), ":2: not UTF-8"),
        (BOMB, ": it expands to more than the limit"),
        ("- {name: x}\n" * 101, ": more than the limit of 100 checks"),
    ],
    ids=lambda value: value[:40] if value[:1] == ":" else "",
)
def test_a_mistake_is_named_with_its_line(machine, composed, raw, message):
    (finding,) = read(machine, composed, raw).findings
    assert finding.level == "error" and f"checks.yaml{message}" in str(finding)


def test_a_bad_or_missing_file_stops_nothing(machine):
    machine.config("a")
    machine.launch("a")
    engine = machine.pid()
    machine.config("a", "LAUNCH_VERIFY=checks.yaml")
    assert "configs/a.env:8" in machine.launch("a", "--replace", code=2).stderr
    machine.write("checks.yaml", GOOD.replace("(?i)", "("))
    assert "checks.yaml:3" in machine.launch("restart", "--reload", code=2).stderr
    assert machine.pid() == engine
