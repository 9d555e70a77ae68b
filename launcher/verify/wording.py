"""Results, in words."""

from launcher.verify import garbage
from launcher.verify.results import Result, Results, Verdict

PHASE = "verifying"
WAY_PAST = "If you mean it, add --no-verify."
_MOST_TOLD = 3


def names(results: list[Result]) -> str:
    return ", ".join(f'"{result.name}"' for result in results)


def reason(results: Results) -> str:
    """Say in one line what is lost. It is empty where nothing is."""
    if not (losses := results.losses):
        return ""
    if losses[0].name == garbage.NAME:
        return losses[0].answer
    was_passed = all(result.verdict is Verdict.LOST for result in losses)
    checks = "the check" if len(losses) == 1 else "the checks"
    return f"it fails {checks} {names(losses)}{', which its predecessor passed' if was_passed else ''}"


def evidence(results: Results) -> list[str]:
    losses = results.losses[:_MOST_TOLD]
    return [line for loss in losses for line in of_loss(loss.name, loss.request, loss.before, loss.answer)]


def of_loss(name: str, request: str, before: str | None, now: str) -> list[str]:
    """Return the lines that show a check's request, the old answer and the new one."""
    said = {"request": request, "before": before, "now": now}
    return [f"{name}:", *(f"  {title:<8} {text}" for title, text in said.items() if text)]


def warning(results: Results) -> str:
    """Tell of the failures that are no loss."""
    failed = [result for result in results.checks if result.verdict is Verdict.FAILED and not result.is_fatal]
    if not failed:
        return ""
    return f"It fails {names(failed)}. Its answer was {failed[0].answer}. `launch verify` shows each check."


def summary(results: Results) -> str:
    counts = {verdict: sum(result.verdict is verdict for result in results.checks) for verdict in Verdict}
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count)
    beside = f" against run {results.compared_with}" if results.compared_with else ""
    return "; ".join([f"Verified{beside} in {results.seconds:.1f}s: {tally}", *_measures(results)]) + "."


def _measures(results: Results) -> list[str]:
    found = [] if results.distance is None else [f"probabilities moved by {results.distance:.3f}"]
    if results.first_token_ms is not None:
        was = f" (before, {results.first_token_ms_before:.0f} ms)" if results.first_token_ms_before else ""
        found.append(f"a token takes {results.first_token_ms:.0f} ms{was}")
    return found
