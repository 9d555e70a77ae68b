"""The one loop that owns a run's state: it takes events, consults the table, and runs the action."""

import asyncio
import signal
import traceback
from dataclasses import dataclass

from launcher import units
from launcher.errors import LaunchError
from launcher.records.runs import identity
from launcher.storage import Json
from launcher.supervise import control, evidence, lifetime
from launcher.supervise.actions import Actions
from launcher.supervise.child import Failure
from launcher.supervise.context import Context
from launcher.supervise.group import Group
from launcher.supervise.hooks import Hooks
from launcher.supervise.states import RESUME, Action, Event, Machine, State, step


@dataclass(frozen=True)
class Message:
    event: Event
    reason: str = ""
    now: bool = False
    failure: Failure | None = None
    epoch: int | None = None  # of the action that sent it; what a cancelled action sent no longer counts


class Supervisor:
    def __init__(self, context: Context) -> None:
        self.context, status = context, context.status
        self.group = Group(context)
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._machine = Machine(
            State(status["state"]), status["restarts"], status.get("streak", 0), status.get("failing", False)
        )
        self._actions = Actions(context, self.group, self._report)
        self._hooks = Hooks(context)
        self._task: asyncio.Task[None] | None = None
        self._epoch = 0
        self._is_urgent = False

    def _report(self, event: Event, reason: str = "", failure: Failure | None = None) -> None:
        self.inbox.put_nowait(Message(event, reason, failure=failure, epoch=self._epoch))

    async def run(self, is_adoption: bool) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, lifetime.reap)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.inbox.put_nowait, Message(Event.STOP, f"stopped by {number.name}"))
        owner = identity(self.context.run.record.get("owner"))
        orphaned = owner and asyncio.create_task(lifetime.exit_of(owner))
        if orphaned:
            orphaned.add_done_callback(
                lambda _: self.inbox.put_nowait(Message(Event.STOP, "its sweep has gone", now=True))
            )
        if is_adoption:
            self.context.note("adopted")
        else:
            self._announce("")
        self.group.publish()
        self._task = asyncio.create_task(self._perform(RESUME[self._machine.state], is_resumed=True))
        while await self._handle(await self.inbox.get()):
            pass
        await self._hooks.finish()

    async def _handle(self, message: Message) -> bool:
        """Whether the run goes on."""
        if message.epoch not in (None, self._epoch):
            return True
        before = self._machine
        if message.event is Event.STOP and before.state is State.STOPPING and not message.now:
            return True  # a second SIGTERM could cut the engine's own drain short
        self._machine, action = step(before, message.event, self.context.policy.max_restarts)
        if action and self._task:
            self._epoch += 1
            await lifetime.cancel(self._task)
        if action is Action.EXIT:
            await self.group.leave()
        if action or self._machine != before or (message.event is Event.IMPAIRED and before.state is State.DEGRADED):
            self._record(message, before, action)
        if action is Action.EXIT:
            control.remove(self.context.run)
            self.context.save()
            return False
        if action:
            was_stopping = before.state is State.STOPPING
            self._is_urgent = message.now or self._machine.failing or (was_stopping and self._is_urgent)
            self._task = asyncio.create_task(self._perform(action))
        return True

    def _record(self, message: Message, before: Machine, action: Action | None) -> None:
        context, machine = self.context, self._machine
        facts: Json = {"reason": message.reason}
        if message.failure:
            facts = evidence.explain(context, self.group, message.failure)
            if machine.failing and before.state is not State.STARTING and before.streak:
                facts["reason"] += f" (after {before.streak} restarts in a row)"
            evidence.save(context, self.group, facts["reason"])
        elif before.state is State.STOPPING or message.event is Event.STABLE:
            facts["reason"] = message.reason if message.event is Event.ABANDON else context.status["reason"]
        if action:
            facts |= {"phase": "", "waiting": False}
        if machine.state is State.READY and not context.status.get("ready_at"):
            facts["ready_at"] = units.timestamp()
        if action is Action.EXIT:
            facts["ended_at"] = units.timestamp()
        is_news = machine.state is not before.state or machine.restarts != before.restarts
        if machine.state is State.DEGRADED and is_news:
            facts["last_degradation"] = message.reason
            facts["degradations"] = context.status.get("degradations", 0) + 1
        context.publish(
            state=machine.state, restarts=machine.restarts, streak=machine.streak, failing=machine.failing, **facts
        )
        if is_news:
            self._announce(before.state)

    def _announce(self, previous: str) -> None:
        status = self.context.status
        self.context.note("state", state=status["state"], previous=previous, reason=status["reason"])
        told = {key: status.get(key) for key in ("name", "run_id", "state", "reason", "url", "restarts")}
        self._hooks.fire(told | {"previous": previous, "at": units.timestamp()})

    async def _perform(self, action: Action, is_resumed: bool = False) -> None:
        actions, engine = self._actions, self.group.children.get("engine")
        try:
            match action:
                case Action.START:
                    event = await actions.start()
                case Action.WATCH:
                    event = await actions.watch()
                case Action.RECOVER if is_resumed and engine and engine.state == "starting":
                    event = await actions.restart()  # an adopted engine that is loading is left to finish
                case Action.RECOVER:
                    event = await actions.recover(self._machine)
                case Action.CYCLE:
                    event = await actions.cycle(self._is_urgent)
                case _:
                    event = await actions.shut_down(self._is_urgent or self._machine.failing)
            self._report(event)
        except LaunchError as error:
            self._fail(action, error if isinstance(error, Failure) else Failure(str(error), code=error.code))
        except Exception as error:
            traceback.print_exc()
            problem = f"the supervisor failed: {error!r} (see supervisor.log)"
            if action is Action.WATCH:  # a fault of ours must not cost a healthy engine its life
                self._report(Event.IMPAIRED, problem)
                await asyncio.sleep(self.context.policy.health_interval)
                self._task = asyncio.create_task(self._perform(action))
            else:
                self._fail(action, Failure(problem))

    def _fail(self, action: Action, failure: Failure) -> None:
        if action is Action.SHUT_DOWN:
            self._report(Event.ABANDON, f"the stop failed: {failure}")
        else:
            self._report(Event.DIED, failure=failure)
