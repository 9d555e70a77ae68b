"""Whether a hold keeps this run from restarting anything."""

import asyncio

from launcher.errors import LaunchError, Say
from launcher.state import holds
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime

HOLD_POLL = 0.25


def hold_on(context: Context) -> holds.Hold | None:
    return None if context.is_measured else holds.covering(context.plan.name)


async def held(context: Context) -> str:
    """Return the hold in words, or nothing. One that cannot be read stands: somebody meant to keep the run down."""
    try:
        return str(await lifetime.call_with_timeout(hold_on, context) or "")
    except LaunchError as error:
        return f"a hold cannot be read: {error}"
    except OSError:  # The state folder is out of reach, and holds with it.
        return ""


async def until_released(context: Context, tell: Say) -> None:
    while hold := await held(context):
        tell(f"not restarting while {hold}")
        await asyncio.sleep(HOLD_POLL)
