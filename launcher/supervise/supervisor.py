"""The one loop that owns a run's state: it takes events, consults the table, and runs the action."""

import asyncio
import signal
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from launcher import units
from launcher.errors import Busy, LaunchError
from launcher.host import processes
from launcher.host.processes import Identity
from launcher.state.status import Cause, State
from launcher.storage import Json
from launcher.supervise import control, evidence
from launcher.supervise.actions import Actions
from launcher.supervise.context import Context
from launcher.supervise.follow_ups import FollowUps
from launcher.supervise.health import door_watch, probation_watch
from launcher.supervise.hooks import Hooks
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Failure
from launcher.supervise.programs.group import Group
from launcher.supervise.start.startup import Starter
from launcher.supervise.states import RESUME, Action, Event, Machine, step
from launcher.supervise.upkeep import Upkeep

_CAUSES = {Event.STOP: Cause.ASKED, Event.RESTART: Cause.ASKED, Event.ABANDON: Cause.ABANDONED}


class Message(NamedTuple):
    event: Event
    reason: str = ""
    now: bool = False
    failure: Failure | None = None
    # This names the action that sent the event, since what a cancelled action sent no longer counts.
    epoch: int | None = None


class Supervisor:
    def __init__(self, context: Context, group: Group, starter: Starter, handover: Json) -> None:
        self.context, status = context, context.current
        self.group = group
        self.upkeep = Upkeep(context, self.group)
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._machine = Machine(status.state, status.restarts, status.streak, status.failing)
        self._hooks, self._follow_ups = Hooks(context), FollowUps(context, handover)
        self._actions = Actions(context, group, starter, self._report, self._follow_ups.begin)
        self._task: asyncio.Task[None] | None = None
        self._epoch = 0
        self._is_urgent = False

    def _report(self, event: Event, reason: str = "", failure: Failure | None = None) -> None:
        self.inbox.put_nowait(Message(event, reason, failure=failure, epoch=self._epoch))

    async def run(self, is_adoption: bool) -> None:
        context, loop = self.context, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, lifetime.reap)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.inbox.put_nowait, Message(Event.STOP, f"stopped by {number.name}"))
        if owner := context.record.owner:
            context.keep_retrying(partial(self._stop_after, owner))
        if is_adoption:
            context.note("adopted")
        else:
            self._announce("")
        self.group.publish()
        self._task = context.background(self._perform(RESUME[self._machine.state], is_resumed=True))
        context.keep_retrying(context.save_forever)
        context.keep_retrying(self.group.admission.keep)
        if context.record.door_port:
            context.keep_retrying(partial(door_watch.watch, context))
        if context.record.follow_up:
            context.keep_retrying(partial(probation_watch.watch, context, self._follow_ups.begin))
        context.keep_retrying(partial(lifetime.in_thread, self.upkeep.tend_logs_forever))
        context.keep_retrying(self.upkeep.repair_forever)
        while await self._handle(await self.inbox.get()):
            pass
        await self._finish()

    async def _stop_after(self, sweep: Identity) -> None:
        await lifetime.exit_of(sweep)
        self.inbox.put_nowait(Message(Event.STOP, "its sweep has gone", now=True))

    async def _finish(self) -> None:
        context = self.context
        self._follow_ups.begin()
        await lifetime.all_of(self._follow_ups.finish(), self._hooks.finish())
        control.remove(context.run)
        if context.policy.on_event:
            with suppress(Busy):
                await lifetime.kill_all(lambda: processes.family(context.hook_marker, (), adopts=None))
        await self.upkeep.finish()
        await context.files.flush()

    async def _handle(self, message: Message) -> bool:
        """Return whether the run goes on."""
        if message.epoch not in (None, self._epoch):
            return True
        before = self._machine
        if message.event is Event.STOP and before.state is State.STOPPING and not message.now:
            return True  # A second SIGTERM could cut the engine's own drain short.
        self._machine, action = step(before, message.event, self.context.policy.max_restarts)
        if action and self._task:
            self._epoch += 1
            await lifetime.cancel(self._task)
        if action is Action.EXIT:
            await self.group.leave()
            await self.upkeep.finish()  # Whoever hears of the end reads the logs.
        if action or self._machine != before or (message.event is Event.IMPAIRED and before.state is State.DEGRADED):
            await self._record(message, before, action)
        if action and action is not Action.EXIT:
            was_stopping = before.state is State.STOPPING
            self._is_urgent = message.now or self._machine.failing or (was_stopping and self._is_urgent)
            self._task = self.context.background(self._perform(action))
        return action is not Action.EXIT

    async def _record(self, message: Message, before: Machine, action: Action | None) -> None:
        context, machine = self.context, self._machine
        facts: Json = {"reason": message.reason, "cause": _CAUSES.get(message.event)}
        if message.failure:
            facts = await self._examine(message.failure, before)
        elif message.event is Event.STABLE or (before.state is State.STOPPING and message.event is not Event.ABANDON):
            facts = {}
        if "cause" in facts:
            facts["is_lost"] = facts["cause"] is Cause.LOST
        if action:
            facts |= {"phase": "", "waiting": False, "blocked": False, "is_unchecked": False}
        if message.failure and before.state is not State.STARTING:
            facts["crashes"] = context.current.crashes + 1
        if machine.state is State.READY and not context.current.ready_at:
            facts["ready_at"] = units.timestamp()
            self._follow_ups.begin()
        if action is Action.EXIT:
            facts["ended_at"] = units.timestamp()
        is_news = machine.state is not before.state or machine.restarts != before.restarts
        if machine.state is State.DEGRADED and is_news:
            facts["last_degradation"] = message.reason
            facts["degradations"] = context.current.degradations + 1
        context.update(
            state=machine.state, restarts=machine.restarts, streak=machine.streak, failing=machine.failing, **facts
        )
        if is_news:
            self._announce(before.state)

    async def _examine(self, failure: Failure, before: Machine) -> Json:
        """Return the status fields that say why. Whatever goes wrong in finding them, the restart goes ahead."""
        context = self.context
        facts: Json = {"reason": context.redact(str(failure)), "code": failure.code, "ended_in": context.current.phase}
        try:
            async with asyncio.timeout(lifetime.CALL_TIMEOUT):
                facts |= evidence.explain(context, self.group, failure)
                if self._machine.failing and before.state is not State.STARTING and before.streak:
                    facts["reason"] += f" (after {before.streak} restarts in a row)"
                await evidence.collect(context, self.group, facts["reason"], facts["advice"], failure.program)
        except Exception as error:
            context.report_fault(error)
        return {"cause": Cause.BUSY if facts["code"] == Busy.code else failure.cause} | facts

    def _announce(self, previous: str) -> None:
        status = self.context.current
        change = {"state": status.state, "previous": previous, "reason": status.reason}
        self.context.note("state", **change, cause=status.cause, serving=(status.health or {}).get("serving"))
        run = {"name": status.name, "run_id": status.run_id, "url": status.url, "restarts": status.restarts}
        self._hooks.fire(run | change | {"at": units.timestamp()})

    async def _perform(self, action: Action, is_resumed: bool = False) -> None:
        while True:
            try:
                return self._report(await self._act(action, is_resumed))
            except Failure as failure:
                return self._fail(action, failure)
            except Exception as error:
                fault = error if isinstance(error, LaunchError) else LaunchError(self.context.report_fault(error))
            if action is not Action.WATCH:
                return self._fail(action, Failure(str(fault), code=fault.code))
            # A fault of ours must not cost a healthy engine its life.
            self._report(Event.IMPAIRED, self.context.redact(str(fault)))
            await asyncio.sleep(self.context.policy.health_interval)

    async def _act(self, action: Action, is_resumed: bool) -> Event:
        actions, server = self._actions, self.context.plan.server
        is_loading = server and self.group.children[server.name].state == "starting"
        match action:
            case Action.START:
                return await actions.start()
            case Action.WATCH:
                return await actions.watch()
            case Action.RECOVER if is_resumed and is_loading:
                return await actions.restart()  # An adopted engine that is loading is left to finish.
            case Action.RECOVER:
                return await actions.recover(self._machine)
            case Action.CYCLE:
                return await actions.cycle(self._is_urgent)
            case _:
                return await actions.shut_down(self._is_urgent or self._machine.failing)

    def _fail(self, action: Action, failure: Failure) -> None:
        if action is Action.SHUT_DOWN:
            self._report(Event.ABANDON, f"the stop failed: {failure}")
        else:
            self.group.blame(failure)
            self._report(Event.DIED, failure=failure)
