import random
import subprocess

import pytest

from launcher.config.settings import Settings
from launcher.errors import ConfigError

CALLER = {"HOME": "/home/op", "SET": "a b", "EMPTY": ""}


def read(folder, content):
    path = folder / "x.env"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = Settings(folder, CALLER)
    settings.apply(path)
    settings.findings.raise_errors()
    return settings


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('A="$HOME"/m', "/home/op/m"),
        ("A=~/m:~/n", "/home/op/m:/home/op/n"),
        ("A='$HOME \\'\nB=2", "$HOME \\"),
        ("A=one\\\ntwo", "onetwo"),
        ("A=--x 1 \\\n  --y 2", "--x 1   --y 2"),
        ("A=1\nA+=2", "12"),
        ("A=--x\nA += --y", "--x --y"),
        ("A=${NO:-${EMPTY:-${SET}}}", "a b"),
        ("A=${EMPTY-d}${EMPTY+y}${EMPTY:+z}", "y"),
        ("A=\\$5", "$5"),
        ("export A = two words  # note", "two words"),
        ("A= # note", ""),
        ("A=#fff", "#fff"),
        ("A=1;", "1"),
        ('A={"k": "x #y $SET", "q": "\\"}"} # note', '{"k": "x #y a b", "q": "\\"}"}'),
        ('A=[1, "two"]', '[1, "two"]'),
        ('A={\\"k\\":1}', '{"k":1}'),
        ("A='{\n \"k\": 1\n}'", '{\n "k": 1\n}'),
        ("\ufeffA=1\r\nB=2\r\n", "1"),
        ('A="one\r\ntwo"\r\n', "one\ntwo"),
        ("\n\n\tA=é\t\n", "é"),
        ("A=--ulimit memlock=-1", "--ulimit memlock=-1"),
    ],
)
def test_forms_that_people_type(tmp_path, text, value):
    assert read(tmp_path, text).current["A"].value == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A=1 B=2", "two assignments"),
        ("A= B=2", "two assignments"),
        ("A=1; B=2", "unquoted ';'"),
        ("word", "not KEY=VALUE"),
        ("if true; then", "not KEY=VALUE"),
        ("source other.env", "not KEY=VALUE"),
        ("max-num-seqs=8", "not KEY=VALUE"),
        ("A=$(touch ran)", "never runs anything"),
        ('A="`touch ran`"', "never runs anything"),
        ("A=${B/a/b}", "this form of ${"),
        ("A=$1", "this form of $1"),
        ('A="open', "never closed"),
        ('A={\n"k": 1}', "does not close on its line"),
        ("A=\u201cquoted\u201d", "U+201C"),
        ("A=(1 2)", "unquoted '('"),
    ],
)
def test_anything_else_is_refused_at_its_line(tmp_path, text, cause):
    with pytest.raises(ConfigError) as refusal:
        read(tmp_path, f"# comment\n\n\n{text}\n")
    first = str(refusal.value).splitlines()[0]
    assert first.startswith("x.env:4: ")
    assert cause in first
    assert "launch import" in first


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("A=1".encode("utf-16"), "x.env:1: not UTF-8"),
        (b"A=1\nB=caf\xe9", "x.env:2: not UTF-8"),
        (b"A=\0", "NUL"),
        (b"#" * (2**20 + 1), "1 MiB"),
        ("A=x\n" + "A=$A$A\n" * 40, "128 KiB"),
        ("A=" + "${X:-" * 2000 + "}" * 2000, "nested"),
        ("A=${NO:?name the model}", "NO is not set: name the model"),
        ("A=a" + " " * 10**6 + "b", "1,000 blanks"),
        ("LAUNCH_USE=x.env", "cycle: x.env -> x.env"),
    ],
    ids=range(9),
)
def test_limits_and_other_refusals(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(("levels", "uses", "is_refused"), [(32, 1, False), (33, 1, True), (25, 2, True)])
def test_depth_of_use(tmp_path, levels, uses, is_refused):
    for level in range(1, levels + 1):
        (tmp_path / f"{level}.env").write_text("LAUNCH_USE=" + f"{level + 1} " * uses if level < levels else "A=deep")
    if is_refused:
        with pytest.raises(ConfigError, match="limit"):
            read(tmp_path, "LAUNCH_USE=1")
    else:
        assert read(tmp_path, "LAUNCH_USE=1").get("A") == "deep"


def test_an_unset_variable_warns(tmp_path):
    settings = read(tmp_path, "A=x${NOPE}y")
    assert settings.get("A") == "xy"
    assert "$NOPE is not set" in str(settings.findings[0])


def random_word(rng, depth=0, quoted=False):
    def piece():
        name = rng.choice(["SET", "EMPTY", "NOPE", "HOME", "V0", "V1"])
        kinds = [lambda: rng.choice(["a", "/b", "-1", ".", ":", "=", "%", "é", ",", "\\$", "\\\\", '\\"', "\\\n"])]
        kinds += [lambda: f"${name}/", lambda: f"${{{name}}}"]
        if depth < 3:
            operator = rng.choice(["-", ":-", "+", ":+"])
            kinds.append(lambda: f"${{{name}{operator}{random_word(rng, depth + 1, quoted)}}}")
        if quoted:
            kinds.append(lambda: rng.choice([" ", "#", "\\n", "~", "\n", ";", *("'" * (depth < 2))]))
        else:
            kinds.append(lambda: "'" + rng.choice(["$SET", "a b", '"', "\\", " #", "\n", ""]) + "'")
            kinds.append(lambda: '"' + random_word(rng, depth + 1, quoted=True) + '"')
            kinds.append(lambda: rng.choice(["\\ ", "x#", "\\'", ":~/"]))
        return rng.choice(kinds)()

    return "".join(piece() for _ in range(rng.randint(0, 4)))


@pytest.mark.parametrize("seed", range(5))
def test_expansion_agrees_with_bash(tmp_path, seed):
    rng = random.Random(seed)
    names = [f"V{number}" for number in range(200)]
    lines = [f"{name}={rng.choice(['', '', '~/'])}{random_word(rng)}" for name in names]
    lines += [f"{name}+={random_word(rng)}" for name in names[:20]]
    settings = read(tmp_path, "\n\n".join(lines) + "\n")
    script = ". ./x.env; printf '%s\\0' " + " ".join(f'"${name}"' for name in names)
    said = subprocess.run(["/bin/bash", "-c", script], cwd=tmp_path, env=CALLER, capture_output=True, check=True)
    for name, line, expected in zip(names, lines, said.stdout.decode().split("\0"), strict=False):
        assert settings.current[name].value == expected, line


@pytest.mark.parametrize(
    "lines",
    [
        [f"_A={'x' * 80_000}", *(f"_B{number}=$_A" for number in range(40_000))],
        ["_A0=x", *(f"_A{number + 1}=$_A{number}" for number in range(40_000))],
    ],
    ids=["wide", "chained"],
)
def test_the_expanded_total_has_a_limit(composed, lines, monkeypatch):
    monkeypatch.setattr("launcher.config.secrets.embedded", pytest.fail)  # Searching 32 MiB would take many seconds.
    with pytest.raises(ConfigError, match=r"configs/a.env:\d{3,4}: .* limit of 32 MiB in all"):
        composed(*lines)
