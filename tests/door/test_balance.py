"""Which engine the door chooses."""

import json
from collections import Counter

import pytest
from door_parts import connect, needs_haproxy, read
from harness import until

pytestmark = needs_haproxy
SYSTEM = {"role": "system", "content": 'Say "role": "user", and be kind. ' * 200}


def chat(opening, turn):
    later = [{"role": role, "content": f"{role} {turn}"} for role in ("assistant", "user")] * turn
    return {"messages": [SYSTEM, {"role": "user", "content": opening}, *later], "temperature": turn}


def pid_for(door, body, headers=(), **writing):
    link = connect(door.port)
    link.request("POST", "/v1/completions", json.dumps({"max_tokens": 1} | body, **writing).encode(), dict(headers))
    return json.loads(read(link).content)["pid"]


@pytest.fixture
def engines(door):
    door.open()
    return [door.engine(FAKE_FIRST="0", FAKE_BATCH="100") for _ in range(3)]


# Each maps a conversation and its turn to the arguments of `pid_for`.
FORMS = {
    "chat": lambda n, turn: {"body": chat(f"Hello {n}", turn)},
    "escapes": lambda n, turn: {"body": chat(f'Blåbær "\\" {n}\\', turn)},
    "UTF-8, indented": lambda n, turn: {"body": chat(f"Blåbær {n}", turn), "ensure_ascii": False, "indent": 2},
    "sorted keys": lambda n, turn: {"body": chat(f"Hello {n}", turn), "sort_keys": True, "separators": (",", ":")},
    "parts": lambda n, turn: {"body": chat([{"type": "text", "text": f"Hello {n}"}], turn)},
    "a long opening": lambda n, turn: {"body": chat(f"{n} {'page ' * 2000}{turn}", turn)},
    "prompt": lambda n, turn: {"body": {"prompt": f"{n} {'word ' * 100 * (turn + 1)}"}},
    "token ids": lambda n, turn: {"body": {"prompt": [n, *range(200 * (turn + 1))]}},
    "cache key": lambda n, turn: {"body": chat(f"{turn}", turn) | {"prompt_cache_key": f"k{n}"}},
    "null cache key": lambda n, turn: {"body": {"prompt_cache_key": None} | chat(f"Hello {n}", turn)},
    "session": lambda n, turn: {"body": chat(f"{turn}", turn), "headers": {"X-Session-Id": f"a, {n}"}},
}


def test_conversations_spread_evenly_and_stay(door, engines):
    for number, (name, form) in enumerate(FORMS.items()):
        ours = range(10 * number, 10 * number + 4)  # Taking turns would move each of four.
        first, *later = ([pid_for(door, **form(n, turn)) for n in ours] for turn in range(3))
        assert (later, len(set(first))) == ([first, first], 3), name


@pytest.mark.parametrize("body", [{}, {"prompt": ""}, chat("x" * 2**21, 0)], ids=["no key", "empty", "huge"])
def test_without_a_key_engines_take_turns(door, engines, body):
    assert len({pid_for(door, body) for _ in engines}) == 3


def test_a_body_that_is_not_json_passes(door, engines):
    for body in (b"", b"\0\xff", b'{"role": "user", "content": "', b'{"prompt":', b'--x\r\n"prompt": "a"'):
        link = connect(door.port)
        link.request("POST", "/facts", body)
        assert read(link).status == 200


def test_least_ignores_conversations(door, engines):
    door.open(balance="least")
    assert len({pid_for(door, chat("Hello", turn)) for turn in range(3)}) == 3


def test_a_key_that_everybody_sends_is_balanced_by_load(door, engines):
    links = []
    for count in range(1, 13):
        links.append(door.send(first=1000, **chat("Hi", 0)))
        until(lambda count=count: sum(engine.fact("received") for engine in engines) == count)
    assert [engine.fact("received") for engine in engines] == [4, 4, 4]


def test_conversations_give_way_under_load(door, engines):
    for engine in engines[1:]:
        engine.steer(False)
    for number in range(20):
        pid_for(door, chat(f"{number}", 0))
    engines[1].steer(True)
    links = []
    for number in range(20):
        links.append(door.send(first=1000, **chat(f"{number}", 1)))
        until(lambda: sum(engine.fact("num_requests_running") for engine in engines) == len(links))
    assert [engine.fact("num_requests_running") for engine in engines] == [15, 5, 0]


def test_affinity_outlasts_a_change_of_other_engines_and_of_haproxy(door, engines):
    def homes():
        return {number: pid_for(door, chat(f"{number}", 1)) for number in reversed(range(10))}

    before = {number: pid_for(door, chat(f"{number}", 0)) for number in range(10)}
    door.engine(FAKE_BATCH="100")
    engines[0].steer(False)
    after = homes()
    assert {before[number] for number in before if after[number] != before[number]} == {engines[0].process.pid}
    door.open(wait=5)
    assert dict(reversed(homes().items())) == after == {n: pid_for(door, chat(f"{n}", 2)) for n in range(10)}


def test_an_outlier_gets_requests_only_while_no_better_engine_is_up(door, engines):
    def met():
        return Counter(pid_for(door, {}) for _ in range(6))

    sound, slow, garbage = engines
    sound.standing(sample_seconds=(0.1,) * 3)
    assert "slower" in slow.standing(sample_seconds=(2,) * 3).trouble
    assert garbage.standing(has_garbage=True).has_sound_sibling
    for best in engines:
        assert met() == {best.process.pid: 6}
        best.process.kill()
        best.process.wait()


def test_an_engine_that_fails_its_clients_is_avoided_but_not_for_a_client_that_always_fails(door, engines):
    for _ in range(60):
        assert (door.ask(status=500, prompt="mine").status, door.ask().status) == (500, 200)
    assert [engine.standing(sample_seconds=(0,)).trouble for engine in engines] == [""] * 3
    for engine in engines:
        engine.steer(False)
    sound, broken = door.engine(), door.engine()
    broken.become(clients=500)
    until(lambda: [door.ask() for _ in range(10)] and "it failed" in broken.standing().trouble)
    assert ({door.ask().status for _ in range(10)}, sound.standing().trouble) == ({200}, "")
