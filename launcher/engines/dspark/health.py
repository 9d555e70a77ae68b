"""Whether drafts still arrive. An engine that lost its drafter keeps answering, only slower. Pure."""

import re
from collections.abc import Mapping
from typing import Any

from launcher.engines.dspark.variables import REMOTE

TOKENS_WITHOUT_A_DRAFT = 32
TOKENS_WITHOUT_A_LOOKUP = 256  # Lookup methods draft nothing for text that does not repeat.
DRAFTS_TO_JUDGE = 200
COLLAPSED_ACCEPTANCE = 0.03  # Healthy drafters reach 0.2 to 0.6, and collapsed ones were seen at 0.015.
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
_TOKENS_NEVER_DRAFTED = 2  # A request's first token is never drafted, and perhaps not its last.

_GOOD_LINES = re.compile(r"remote DSpark async mode on|remote DSpark proxy process running|through proxy process pid")
_BAD_LINES = {
    "permanent": re.compile(r"disabled for this engine run"),
    "fallback": re.compile(r"async mode off|did not start"),
    "passing": re.compile(r"lost \(|circuit breaker open|connect/HELLO.*fail"),
}


def _section(stats: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = stats.get(name)
    return section if isinstance(section, dict) else {}


def stalled(method: str, change: Mapping[str, float]) -> bool:
    """Return whether this many tokens without a single draft is too many."""
    limit = TOKENS_WITHOUT_A_LOOKUP if method.lower() in _LOOKUP_METHODS else TOKENS_WITHOUT_A_DRAFT
    draftable = change.get("generated", 0) - _TOKENS_NEVER_DRAFTED * change.get("finished", 0)
    return bool(method) and not change.get("drafts") and draftable >= limit


class DraftHealth:
    def __init__(self, method: str = "", is_remote: bool = False, drafts_locally: bool = False) -> None:
        """`drafts_locally`: the engine has its own drafter too, so drafts do not show that the remote one works."""
        self._method, self._is_remote, self._drafts_locally = method, is_remote, drafts_locally
        self._alarms: dict[str, str] = {}
        self._undrafted = {"generated": 0.0, "finished": 0.0}
        self._drafted = self._accepted = 0.0
        self._stats: Mapping[str, Any] = {}
        self._logged_this_interval = False
        self.acceptance: float | None = None

    @classmethod
    def of(cls, method: str, env: Mapping[str, str]) -> "DraftHealth":
        drafts_locally = env.get(f"{REMOTE}_POLICY", "").lower() != "capacity"
        return cls(method, bool(env.get(REMOTE)), drafts_locally)

    @property
    def alarms(self) -> list[str]:
        return list(self._alarms.values())

    @property
    def needs_traffic(self) -> bool:
        """Only drafts can show that these have passed, so an idle engine has to be asked for some."""
        return any(
            kind in self._alarms for kind in ("stall", "acceptance", "passing", "rounds", "proxy", "dead", "hello")
        )

    def see_line(self, line: str) -> None:
        if not (self._is_remote or "dspark" in line.lower()):
            return
        for kind, pattern in _BAD_LINES.items():
            if pattern.search(line):
                self._alarms[kind] = f"the engine logged: {re.sub(r'^.*?[.]py:[0-9]+. ', '', line).strip()[:200]}"
                self._logged_this_interval = True
                return
        if _GOOD_LINES.search(line):
            self._clear("fallback", "passing", "dead")

    def see_metrics(self, change: Mapping[str, float]) -> None:
        """`change` is the counters' rise over one interval."""
        if change.get("drafts", 0) > 0:
            self._undrafted = dict.fromkeys(self._undrafted, 0.0)
            self._clear("stall", "proxy", "dead")
            if not self._logged_this_interval:
                self._clear("passing")
            if not self._drafts_locally:
                self._clear("hello")
                rounds = change.get("generated", 0) - change.get("accepted", 0)
                if change["drafts"] > rounds / 2:
                    self._clear("rounds")
        elif change.get("generated", 0) > _TOKENS_NEVER_DRAFTED * change.get("finished", 0):
            self._undrafted = {name: total + change.get(name, 0) for name, total in self._undrafted.items()}
            if stalled(self._method, self._undrafted):
                self._alarms["stall"] = "tokens flow but drafts have stopped"
        self._logged_this_interval = False
        self._drafted += change.get("drafted", 0)
        self._accepted += change.get("accepted", 0)
        if self._drafted >= DRAFTS_TO_JUDGE:
            self.acceptance, self._drafted, self._accepted = self._accepted / self._drafted, 0, 0
            is_low = self.acceptance < COLLAPSED_ACCEPTANCE
            self._set("acceptance", is_low and f"draft acceptance has collapsed to {self.acceptance:.1%}")

    def see_stats(self, stats: Mapping[str, Any], proxy_trouble: str = "") -> None:
        """Take in the engine's stats file.

        It is rewritten only now and then, so newer evidence outranks an unchanged one.
        """
        self._set("proxy", proxy_trouble)
        if stats == self._stats:
            return
        counters, before = _counters(stats), _counters(self._stats)
        self._stats = stats
        rise = {name: count - before.get(name, 0) for name, count in counters.items()}
        good = rise.get("rounds_ok", 0)
        if _failed_rounds(rise) > max(good, 0):
            self._alarms["rounds"] = "the remote drafter's rounds fail or fall back"
        elif good > 0:
            self._clear("rounds")
            if before and not self._logged_this_interval:
                self._clear("passing")
        self._set(
            "disabled", stats.get("disabled_reason") and f"remote drafting is disabled: {stats['disabled_reason']}"
        )
        self._set("dead", stats.get("async_dead") and "the engine's proxy process is dead")
        self._set("hello", stats.get("rounds") and not counters.get("hellos") and "the drafter has never connected")

    def _set(self, kind: str, alarm: object) -> None:
        if alarm:
            self._alarms[kind] = str(alarm)
        else:
            self._clear(kind)

    def _clear(self, *kinds: str) -> None:
        for kind in kinds:
            self._alarms.pop(kind, None)


def _counters(stats: Mapping[str, Any]) -> dict[str, int]:
    return {name: count for name, count in _section(stats, "counters").items() if isinstance(count, int)}


def _failed_rounds(counters: Mapping[str, int]) -> int:
    """A failed round also falls back, so the three families of counters overlap."""
    families = ("rounds_failed", "fallback_", "proxy_lost_")
    return max(sum(count for name, count in counters.items() if name.startswith(family)) for family in families)


def proxy_pid(stats: Mapping[str, Any]) -> int | None:
    proxy = _section(stats, "async_proxy")
    return proxy["pid"] if proxy.get("mode") == "process" and isinstance(proxy.get("pid"), int) else None
