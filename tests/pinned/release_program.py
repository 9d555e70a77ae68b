"""A program written for the release 0.1.0, which uses the functions and classes that have since moved or changed.

Each part yields what it sees. `python release_program.py PART` prints that, and needs the configs `a` and `a-p`.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from launcher.cli import foreground, launching, outcome
from launcher.config.names import Source
from launcher.operate import custody, intent, start, verbs
from launcher.operate.request import Request
from launcher.plan import importer, shell_import
from launcher.plan.compose import compose
from launcher.records import holds, runs
from launcher.supervise.context import Context
from launcher.supervise.engine_health import EngineHealth
from launcher.supervise.group import Group
from launcher.sweep.production import Production


def request(name, *sets):
    return Request.of(compose(Source(name, os.environ["LAUNCH_ROOT"], None, sets)), "up")


def begin(name, *sets, **options):
    with intent.lock():
        return start.begin(request(name, *sets), **options)


def up(name):
    custody.wait_until_up(run := begin(name).run)
    while run.status()["state"] != "ready":  # the release wrote the file a moment after it told
        time.sleep(0.01)
    return run


def live():
    with intent.lock():
        return sorted(run.plan.name for run in start.live_runs(runs.unfinished()))


def word(run):
    return run.plan.api(run.placement.port, {}).complete("One", 1, 30)[0]


def attempt(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except Exception as error:
        return type(error).__name__


def operating():
    started, seen = begin("a"), []
    run = started.run
    yield started.is_new, started.displaced
    yield custody.wait_until_up(run, seen.append)["state"], seen[-1]["name"], word(run)
    yield begin("a").is_new, start.is_unchanged(run, request("a")), start.is_unchanged(run, request("a", "SEED=1"))
    yield attempt(begin, "a", "SEED=1")
    yield verbs.ensure("a", lambda: request("a"), False)
    same, restarts = verbs.restart(run)
    yield same == run, restarts, custody.wait_until_up(run, after_restarts=restarts)["restarts"]
    kept = verbs.keepsakes([run], "rollback")
    newer = begin("a-p", displace=True)
    yield newer.displaced == (run,), outcome.wait_until_up(newer.run), word(newer.run), live()
    with intent.lock():
        yield (targets := verbs.rollback_targets(newer.run)) == [run]
        (back,) = verbs.rollback(newer.run, targets, kept)
    yield custody.wait(back, lambda status: status["state"] == "ready")["name"], word(back), live()
    yield verbs.stop(back, why="the program is done"), custody.wait_until_ended(back)["state"], back.status()["reason"]
    yield attempt(verbs.stop, back)
    again, restarts = verbs.restart(back)
    yield again == back, restarts, custody.wait_until_up(again)["state"]


def launching_():
    yield launching.launch(request("a"), replace=False, anywhere=False), live()
    yield launching.launch(request("a-p", "FAKE_FAILS=broken"), replace=True, anywhere=False), live()
    yield launching.reload(run := intent.of("a").run, None, None, now=True, no_wait=False), intent.of("a").run == run
    failed = next(run for run, status in runs.newest_first() if status["state"] == "failed")
    yield outcome.tell_end(failed, failed.status()), outcome.wait_until_up(failed, is_quiet=True)
    interruption = launching.Interruption(foreground=True)
    interruption.stops(run := intent.of("a").run)
    yield foreground.attend(run, when_up=lambda: signal.raise_signal(signal.SIGTERM)), interruption.happened, live()


def sweeping():
    production = Production([up("a")], "s", say=lambda text: None)
    with intent.lock():
        production.hold()
    production.drain()
    yield live(), attempt(verbs.ensure, "a", lambda: request("a"), False)
    yield production.restore(), live(), holds.stored()
    production = Production([intent.of("a").run], "s", say=lambda text: None)
    with intent.lock():
        production.hold()
    production.drain()
    (restored,) = verbs.restore_after_sweep(*holds.stored())
    yield custody.wait_until_up(restored)["state"], holds.stored()
    verbs.stop(restored)
    custody.wait_until_ended(restored)
    arm = begin("a-p", has_intent=False).run
    yield custody.wait_until_up(arm)["state"], intent.of("a-p"), verbs.stop(arm)


def supervising():
    async def look(run):
        context = Context(run, {}, {})
        context.save = lambda: None  # the file is its real supervisor's
        group = Group(context)
        summary = group.engine.summary()
        seen = [context.status["state"], sorted(summary), summary["pid"] == group.engine.leader.pid]
        context.followers.append(lambda: seen.append(context.status["state"]))
        context.publish(state="degraded", processes=[summary], own_key=1)
        context.status |= {"reason": "ours"}
        seen += [context.status["own_key"], context.status["reason"], context.status["processes"][0]["name"]]
        health = EngineHealth(context, group.engine)
        health.failures, health.last_failure = 2, "ours"
        context.api.embeds = True
        return [*seen, health.failures, health.last_failure, context.api.embeds]

    yield asyncio.run(look(up("a")))


def importing():
    for text in (
        "CUDA_VISIBLE_DEVICES=1 vllm serve org/model --max-model-len 4096 \\\n  --enforce-eager > log 2>&1 &",
        "# serves\npython -m vllm.entrypoints.openai.api_server --model 'my model' --port 9000  # the usual",
    ):
        (words,) = importer.command_words(text)
        yield words, importer.find_server(words), importer.looks_like_a_command(text)
        yield importer.from_command_line(text).keys
    yield [importer.looks_like_a_command(text) for text in ("echo vllm serve m", "CMD=vllm serve", "MODEL='open")]
    yield attempt(importer.command_words, "vllm serve 'open"), attempt(importer.from_command_line, "ls -l")
    yield importer.from_yaml("model: org/model\nmax-num-seqs: 8\n", "config.yaml").keys
    (script := Path("settings.sh")).write_text("export MODEL=org/model\nMAX_NUM_SEQS=$((4 * 2))\n")
    yield shell_import.from_shell(script.resolve(), None).keys


PARTS = {part.__name__.rstrip("_"): part for part in (operating, launching_, sweeping, supervising, importing)}

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        for step in PARTS[sys.argv[1]]():
            print(json.dumps(step), file=sys.__stdout__, flush=True)
