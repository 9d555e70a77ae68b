"""A supervisor's pages: it waits until a state has lasted, and leaves the rest to `notify`."""

import asyncio
from functools import partial

from launcher.config.secrets import NOTIFY
from launcher.host.processes import Identity
from launcher.notify import alarms, pages
from launcher.notify.alarms import Kind
from launcher.state.status import State
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime

_TYPED = ("up", "replay", "reload", "restart")  # Whoever typed these sees a failed start.
_LAST_PATIENCE = 5  # systemd and Slurm end whatever is left once the run has ended.


class Paging:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._is_wanted = pages.is_wanted(context.plan) and not context.is_measured
        self._turn = asyncio.Lock()  # The lock keeps the pages in order.
        self._waiting: asyncio.Task[None] | None = None
        self._sending: list[asyncio.Task[None]] = []
        self._deliveries: list[Identity] = []
        if self._is_wanted and not context.secret_values.get(NOTIFY):
            context.warn("notify", f"pages do not arrive: {pages.LOST_URLS}")
        if context.current.is_serving:  # The run has been adopted.
            self.see_state()

    def see_state(self) -> None:
        status, record = self._context.current, self._context.record
        if self._waiting:
            self._waiting.cancel()
        is_attended = not status.ready_at and record.verb in _TYPED and not record.foreground
        if not self._is_wanted or not (kind := alarms.kind_of(status.state, status.streak, is_attended)):
            return
        if status.is_serving:
            self._waiting = self._context.background(self._send_if_it_lasts(kind))
        else:
            self._send(kind, f"{status.reason.rstrip('.')}. {status.advice}")

    async def _send_if_it_lasts(self, kind: Kind) -> None:
        context = self._context
        async with self._turn:
            told = await lifetime.in_thread(pages.told, context.plan.name)
        await asyncio.sleep(alarms.patience(told.of(context.record.replica), kind, context.policy.stable_after))
        url = context.record.door_url or context.current.url
        self._send(kind, f"It serves at {url}." if kind is Kind.RECOVERED else context.current.reason)

    def _send(self, kind: Kind, cause: str) -> None:
        context = self._context
        page = partial(
            pages.page, kind, context.plan, cause, run_id=context.run.id, secret_values=context.secret_values
        )

        async def in_turn() -> None:
            async with self._turn:
                delivery = await lifetime.in_thread(page)
            self._deliveries = [each for each in (*self._deliveries, delivery) if each and each.alive]

        self._sending = [*(task for task in self._sending if not task.done()), context.background(in_turn())]

    async def finish(self) -> None:
        """The news of a failure goes on being retried. A stop leaves no process."""

        async def deliveries() -> None:
            await asyncio.gather(*self._sending, return_exceptions=True)
            for delivery in self._deliveries:
                await lifetime.exit_of(delivery)

        await lifetime.first_of(deliveries(), asyncio.sleep(_LAST_PATIENCE))
        if self._context.current.state is State.STOPPED:
            await lifetime.ask_to_end(self._deliveries, 1)
