"""Where an engine on a GPU keeps Triton's kernels."""

import pytest

INSIDE = "torch_compile_cache/triton"


@pytest.mark.parametrize(
    ("line", "callers", "expected"),
    [
        ("", {}, f"home/.cache/vllm/{INSIDE}"),
        ("", {"XDG_CACHE_HOME": "{at}/xdg"}, f"xdg/vllm/{INSIDE}"),
        ("VLLM_CACHE_ROOT={at}/root", {"XDG_CACHE_HOME": "{at}/xdg"}, f"root/{INSIDE}"),
        ("", {"VLLM_CACHE_ROOT": "~/root"}, f"home/root/{INSIDE}"),
        ("TRITON_CACHE_DIR={at}/own", {}, "own"),
        ("", {"TRITON_CACHE_DIR": "{at}/own"}, "own"),
        ("LAUNCH_UNSET=TRITON_CACHE_DIR", {}, None),
        ("VLLM_CACHE_ROOT=/dev/null/root", {}, None),
    ],
)
def test_it_lies_in_the_compile_cache_unless_the_user_chose(machine, line, callers, expected):
    at = machine.folder
    machine.gpus({})
    machine.config("a", line.format(at=at))
    machine.launch("a", env={"HOME": str(at / "home")} | {key: value.format(at=at) for key, value in callers.items()})
    assert machine.facts()["env"].get("TRITON_CACHE_DIR") == (expected and f"{at}/{expected}")


def test_an_engine_without_a_gpu_gets_none(machine):
    machine.config()
    machine.launch("a")
    assert "TRITON_CACHE_DIR" not in machine.facts()["env"]
