"""LoRA adapters that were loaded at run time, which an engine forgets when it ends."""

from contextlib import suppress

from launcher.engines.catalogue import key_of
from launcher.errors import LaunchError
from launcher.state.runs import Run
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime

_PATIENCE = 5.0
_WARNING = "adapters"


def _can_load(context: Context) -> bool:
    return bool(context.plan.server and context.plan.ranks[0].flags.has("enable-lora"))


async def check_after_start(context: Context) -> None:
    """Warn of those that this run, or the run that it repeats, had before."""
    if not _can_load(context):
        return
    before = set(context.current.adapters)
    if not context.current.ready_at and context.record.plan_of and context.record.verb != "replay":
        with suppress(LaunchError, OSError):
            before |= set(Run(context.record.plan_of).read_status().adapters)
    context.update(lost_adapters=tuple(sorted({*context.current.lost_adapters, *before})))
    await check(context)


async def check(context: Context) -> None:
    if not _can_load(context) or (served := await lifetime.in_thread(context.api.adapters, _PATIENCE)) is None:
        return
    lost = tuple(name for name in context.current.lost_adapters if name not in served)
    context.update(adapters=served, lost_adapters=lost)
    text = f"Adapters that were loaded at run time are gone since the last start: {', '.join(lost)}."
    advice = f"Load them again, and add them to {key_of(context.plan.kind.adapters_flag)}."
    context.warn(_WARNING, f"{text} {advice}" if lost else "")
