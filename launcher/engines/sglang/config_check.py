"""What SGLang said as it read its flags and the model's configuration."""

from collections.abc import Iterator
from pathlib import Path

from launcher.engines.flags import Flags
from launcher.engines.interface import ConfigCheck, Problem
from launcher.storage import Json

_LONGEST_QUOTE = 400


class SglangConfigCheck(ConfigCheck):
    script = Path(__file__).with_name("build_config.py")

    def of_answer(self, flags: Flags, answer: Json, runs_on_cpu: bool) -> Iterator[Problem]:
        if obstacle := answer.get("obstacle"):
            yield Problem.unchecked(obstacle["text"][:_LONGEST_QUOTE])
        if refusal := answer.get("refusal"):
            text = refusal["text"]
            named = (one.name for one in flags.options if f"--{one.name}" in text)
            yield Problem(
                "error", f"SGLang refuses it: {text[:_LONGEST_QUOTE]}", flag=refusal["flag"] or next(named, None)
            )

    def may_keep(self, answer: Json, runs_on_cpu: bool) -> bool:
        return not answer.keys() & {"refusal", "obstacle"}
