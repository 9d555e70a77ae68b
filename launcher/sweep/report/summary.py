"""A report in words: the answer, what it was measured on, and what has regressed."""

from statistics import median_low

from launcher.storage import Json
from launcher.sweep.judge.quality import lost_checks, margin_of
from launcher.sweep.judge.statistics import Comparison
from launcher.sweep.report.model import Report, measured_input

_TITLES = {
    "output_throughput": "output throughput",
    "request_throughput": "request throughput",
    "total_token_throughput": "total throughput",
    "acceptance": "draft acceptance",
    "ms_per_round": "time per decode round",
    "joules_per_token": "energy per token",
}
_LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "time between tokens",
    "e2el": "time per request",
}
_ARMS_IN_AN_ANSWER = 4
_WIDEST_INTERVAL = 4  # This is the ratio of its ends, as from -50% to +100%.
TOO_FEW_ROUNDS = "Too few rounds to say"
_PROFILE_VERDICTS = {"worse": "pays", "better": "costs", "same": "has no effect", "unclear": "is unclear"}


def title_of(metric: str) -> str:
    kind, _, rest = metric.partition("_")
    latency = _LATENCIES.get(rest.removesuffix("_ms"))
    return f"{kind} {latency}" if latency else _TITLES.get(metric, metric)


def inverse(change: float) -> float:
    """Return the control against the arm, from the arm against the control."""
    return 1 / max(1 + change, 1e-9) - 1


def answer_sentences(report: Report) -> list[str]:
    """Return the sentences, the most important first."""
    rows = sorted(report.overall, key=lambda row: (row.verdict != "better", row.verdict == "unclear"))
    sentences = [*regressions(report)[:1], *(_about(report, row) for row in rows[:_ARMS_IN_AN_ANSWER])]
    if len(rows) > _ARMS_IN_AN_ANSWER:
        sentences.append(f"The tables have the other {len(rows) - _ARMS_IN_AN_ANSWER}.")
    sentences += [*what_got_worse(report), *_capacity(report)]
    if not sentences:
        values = [means[report.metric] for means in report.means().values() if report.metric in means]
        found = f"has {title_of(report.metric)} {span(values, '.4g')}" if values else "has no valid result"
        sentences.append(f"{report.control} {found}.")
    if report.failures:
        sentences.append("Some of the sweep failed.")
    if report.explored:
        sentences.insert(
            0, f"Exploratory: the sweep was planned on {report.sweep['metric']}, so confirm this in another."
        )
    return sentences


def _about(report: Report, row: Comparison) -> str:
    metric, control = title_of(row.metric), report.control
    quality = next((entry for entry in report.quality if entry.arm == row.arm), None)
    if row.fails_quality and quality:
        speed = "" if row.change is None else f", whatever its {metric} ({row.change:+z.1%})"
        return f"{row.arm} fails the quality check and cannot win{speed}: {quality.fault}."
    if row.change is None:
        return f"{row.arm} has no valid round to compare with {control}."
    if profile := report.sweep.get("without", {}).get(row.arm):
        harm = f", and {harm}" if (harm := profile_harm(report, row.arm)) else ""
        effect = f"{metric} is {inverse(row.change):+z.1%} with it"
        return f"The profile {profile} {profile_verdict(report, row)}: {effect}{harm}."
    saying = {"same": "is the same as", "unclear": "is not clearly different from"}
    relation = saying.get(row.verdict, f"is {row.verdict} than")
    return f"{row.arm} {relation} {control}: {measured_change(row)}."


def measured_change(row: Comparison) -> str:
    """Return such as "capacity is +20.0% (95% interval +12.0% to +28.6%)"."""
    bounds = interval(row.low, row.high)
    certainty = bounds if bounds == TOO_FEW_ROUNDS else f"95% interval {bounds}"
    return f"{title_of(row.metric)} is {row.change:+z.1%} ({certainty})"


def is_vague(low: float | None, high: float | None) -> bool:
    return low is None or high is None or 1 + high > _WIDEST_INTERVAL * (1 + low)


def interval(low: float | None, high: float | None) -> str:
    """Of a very wide interval, only an end that excludes zero tells anything."""
    if not is_vague(low, high):
        return f"{low:+z.1%} to {high:+z.1%}"
    if low is not None and low > 0:
        return f"{low:+z.1%} or more"
    return f"{high:+z.1%} or less" if high is not None and high < 0 else TOO_FEW_ROUNDS


def what_got_worse(report: Report) -> list[str]:
    rows = report.setbacks
    losses = ", ".join(f"{title_of(row.metric)} is {row.change:+z.1%}" for row in rows)
    return [f"What gets worse with {rows[0].arm}: {losses}."] if rows else []


def profile_verdict(report: Report, row: Comparison) -> str:
    """Derive it from the verdict of the arm that lacks it."""
    return (
        "trades quality" if row.verdict == "worse" and profile_harm(report, row.arm) else _PROFILE_VERDICTS[row.verdict]
    )


def profile_harm(report: Report, arm: str) -> str:
    """The control is the one that has the profile, so here it is the control that can fail the quality check."""
    if lost := lost_checks(report.sweep, report.control, arm):
        return f"with it, {lost}"
    rise = next((inverse(row.change) for row in report.quality if row.arm == arm and row.change), 0)
    return f"it raises perplexity by {rise:.1%}" if rise > margin_of(report.sweep) else ""


def capacities(report: Report) -> dict[tuple[str, int, int | None], list[int]]:
    """Return each round's, by arm, input tokens and output tokens."""
    found: dict[tuple[str, int, int | None], list[int]] = {}
    for row in map(report.labelled, report.capacity):
        found.setdefault((row["arm"], row["input_tokens"], row.get("output_tokens")), []).append(row["concurrency"])
    return dict(sorted(found.items(), key=lambda item: (item[0][1:], report.sweep["arms"].index(item[0][0]))))


def clients(report: Report, count: int) -> str:
    """At the ends of the range, a search only knows a bound."""
    lowest, highest = report.sweep["concurrency"][0], report.sweep["concurrency"][-1]
    return {0: f"fewer than {lowest}", highest: f"at least {highest}"}.get(count, str(count))


def _capacity(report: Report) -> list[str]:
    own = {key: median_low(found) for key, found in capacities(report).items() if key[0] == report.control}
    if not own or report.explored:
        return []
    (_, tokens, _), least = min(own.items(), key=lambda item: item[1])
    hardest = f" at its hardest load ({tokens} tokens in)" if len(own) > 1 else ""
    return [f"{report.control} meets the objective with {clients(report, least)} concurrent clients{hardest}."]


def regressions(report: Report) -> list[str]:
    found = []
    for row in report.regressions:
        what, since = f"{row.arm}'s {title_of(row.metric)}", f"sweep {report.against}"
        if row in report.spoiled:
            since = "its lowest"
        elif row.arm != report.control:
            what += ", relative to the control's,"
        if row not in (*report.spoiled, *report.movements):
            drift = report.drifts[row.arm]
            nights = "the last good night" if drift.nights == 1 else f"the mean of {drift.nights} good nights, up to"
            since = f"{nights} {drift.last_good} (the limit is {drift.limit:.1%})"
        found.append(f"Regression: {what} is {row.change:+z.1%} against {since}.")
    if found:
        found.append(f"If that is meant, `launch report {report.sweep['id']} --accept` makes it the reference.")
    return found


def span(values: list[float], style: str = ".0f") -> str:
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


def conditions(report: Report) -> dict[str, str]:
    """Return what the control was measured on. What is not known is left out."""
    setup, sweep = report.setups.get(report.control, {}), report.sweep
    model, machine = setup.get("model", {}), setup.get("machine", {})
    cards = [str(text).rpartition(" ")[0] for name, text in machine.items() if "GPU " in name]
    hardware = [f"{cards.count(card)} \N{MULTIPLICATION SIGN} {card}" for card in dict.fromkeys(cards)] or ["no GPU"]
    hosts = dict.fromkeys(str(host) for name, host in machine.items() if name.endswith("host"))
    driver = [f"driver {machine['driver']}"] if machine.get("driver") else []
    engine = [
        setup.get("engine", {}).get("version"),
        *(f"image {name[:19]}" for name in setup.get("image", {}).values()),
    ]
    engine += [f"{len(files)} overlaid files"] if (files := setup.get("overlay files")) else []
    found = {
        "Model": model.get("name", "") + (f" at {model['revision'][:18]}" if model.get("revision") else ""),
        "Engine": ", ".join(filter(None, engine)),
        "Machine": ", ".join([*hosts, *hardware, *driver]) if machine else "",
        "Commit": setup.get("configs", {}).get("commit", ""),
        "Data": _data(report),
        "Objective": " ".join(map(str, report.method.bounds)),
        "Rounds": _rounds(sweep, max((cell["round"] for cell in report.cells), default=0)),
    }
    return {name: text for name, text in found.items() if text}


def _data(report: Report) -> str:
    valid = [cell["metrics"] for cell in report.cells if cell["ok"] and measured_input(cell["metrics"])]
    name = "random prompts" if report.data_name == "random" else report.data_name
    if report.sweep.get("traffic"):
        name += " in the shape of its traffic"
    if share := report.sweep.get("cached_share"):
        name += f", with {share:.0%} in common"
    if report.sweep["bench_cmd"] and not report.sweep.get("dataset"):
        name = "that of SWEEP_BENCH_CMD"
    if not valid:
        return name
    outputs = [metrics.get("total_output_tokens", 0) / metrics["completed"] for metrics in valid]
    return f"{name}; measured means of {span(list(map(measured_input, valid)))} tokens in and {span(outputs)} out"


def _rounds(sweep: Json, last: int) -> str:
    if sweep.get("least_rounds"):
        return f"{last}, of {sweep['least_rounds']} to {sweep['rounds']}; an arm stops once its verdict is clear"
    return str(last) if last == sweep["rounds"] else f"{last} of {sweep['rounds']}"
