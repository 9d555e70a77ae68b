"""What `launch verify` returns: today's results beside the stored ones."""

from dataclasses import dataclass

from launcher.verify.results import Result, Results, Verdict


@dataclass(frozen=True)
class Compared:
    name: str
    verdict: Verdict
    request: str
    answer: str
    stored_verdict: Verdict | None = None
    stored_answer: str | None = None

    @classmethod
    def of(cls, now: Result, stored: Result | None) -> "Compared":
        before = (stored.verdict, stored.before or stored.answer) if stored else (None, None)
        return cls(now.name, now.verdict, now.request, now.answer, *before)


@dataclass(frozen=True)
class Verified:
    """The checks of one replica, beside its stored results."""

    name: str
    run_id: str
    ok: bool
    checks: tuple[Compared, ...]
    distance: float | None
    first_token_ms: float | None
    stored_first_token_ms: float | None

    @classmethod
    def of(cls, name: str, run_id: str, now: Results, stored: Results) -> "Verified":
        checks = tuple(Compared.of(result, stored.check(result.name)) for result in now.checks)
        return cls(name, run_id, not now.losses, checks, now.distance, now.first_token_ms, stored.first_token_ms)
