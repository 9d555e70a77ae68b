"""The result of `launch verify`, as text."""

from launcher.cli.output import shortened, table
from launcher.verify import wording
from launcher.verify.outcome import Verified
from launcher.verify.results import Verdict


def as_table(found: Verified) -> str:
    rows = [(one.name, one.stored_verdict or "-", str(one.verdict), shortened(one.answer, 60)) for one in found.checks]
    rows.append(("time to a token", _time(found.stored_first_token_ms), _time(found.first_token_ms), ""))
    if found.distance is not None:
        rows.append(("probabilities moved by", "", f"{found.distance:.3f}", ""))
    lines = [f"{found.name} (run {found.run_id})", table(("CHECK", "STORED", "NOW", "ANSWER"), rows)]
    for one in found.checks:
        if one.verdict is Verdict.LOST:
            lines += ["", *wording.of_loss(one.name, one.request, one.stored_answer, one.answer)]
    return "\n".join(lines)


def _time(milliseconds: float | None) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds else "-"
