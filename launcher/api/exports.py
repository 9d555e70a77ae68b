"""A launch as a systemd unit, a crontab, a shell script or a Slurm job, each quoted for its reader."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import storage
from launcher.config import names
from launcher.config.names import Source
from launcher.config.secrets import MASK
from launcher.errors import ConfigError, Say, ignore
from launcher.host import commands
from launcher.host.processes import user_name
from launcher.operate import sources
from launcher.plan.compose import run_name
from launcher.plan.model import CALLER, Plan
from launcher.sweep.spec import Spec

if TYPE_CHECKING:
    from launcher.plan.compose import Composition

_LONGEST_CRON_COMMAND = 950
_CALLERS_OWN = ("LAUNCH_LEASES", "LAUNCH_AUTO_PORTS", "LAUNCH_DEMO")


@dataclass(frozen=True)
class Export:
    plan: Plan
    options: list[str]  # The options are the name, and everything that chooses its files.
    is_sweep: bool = False
    say: Say = ignore

    @property
    def env(self) -> dict[str, str]:
        kept = {name: os.environ[name] for name in _CALLERS_OWN if name in os.environ}
        inherited = {name: value for name, value in self.plan.inherited.items() if name != "CUDA_VISIBLE_DEVICES"}
        return {"LAUNCH_STATE": str(storage.state_dir()), **kept, **inherited}

    @property
    def launch(self) -> list[str]:
        script = Path(sys.executable).with_name("launch")
        return [str(script)] if script.exists() else [sys.executable, "-P", "-m", "launcher"]

    def argv(self, *command: str) -> list[str]:
        verb, *further = ("sweep",) if self.is_sweep else command
        return [*self.launch, verb, *self.options, *further]

    def exports(self) -> list[str]:
        return [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]


def _unit_word(word: str, in_command: bool = True) -> str:
    escaped = (
        word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r").replace("%", "%%")
    )
    escaped = escaped.replace("$", "$$") if in_command else escaped
    return escaped if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII) else f'"{escaped}"'


def systemd(export: Export) -> str:
    plan, policy = export.plan, export.plan.policy
    if export.is_sweep:
        raise ConfigError("A sweep is exported for cron, shell or slurm.")
    environment = "\n".join(f"Environment={_unit_word(f'{name}={value}', False)}" for name, value in export.env.items())
    program, *arguments = export.argv("up", "--foreground")
    reload = [*export.launch[1:], "restart", plan.name, "--reload", "--follow"]
    return f"""\
# Save as /etc/systemd/system/launch-{plan.name}.service
[Unit]
Description=launch {plan.name}
Wants=network-online.target
After=network-online.target docker.service

[Service]
Type=notify
User={user_name()}
{environment}
ExecStart={_unit_word(program, False)} {" ".join(map(_unit_word, arguments))}
ExecReload={_unit_word(program, False)} {" ".join(map(_unit_word, reload))}
# A download, or the reload of several replicas, may take long. Each start has LAUNCH_START_TIMEOUT.
TimeoutStartSec=infinity
TimeoutStopSec={policy.longest_drain() + max(policy.stop_timeout, plan.shutdown_timeout) + 60:.0f}
KillMode=mixed
# An engine that the kernel kills for memory is restarted, so the unit must outlive it.
OOMPolicy=continue
# RDMA and pinned buffers lock more than the default 8 MiB.
LimitMEMLOCK=infinity
# The launcher restarts the engine itself. A first start that fails is tried again, unless the settings are wrong.
Restart=on-failure
RestartPreventExitStatus=2
RestartSec=30

[Install]
WantedBy=multi-user.target"""


def cron(export: Export) -> str:
    words = [*(f"{name}={value}" for name, value in export.env.items()), *export.argv("ensure")]
    if any("\n" in word or "\r" in word for word in words):
        raise ConfigError("A crontab cannot hold a line break. Put that value in a file.")
    # cron ends a command at a bare %, and takes a backslash before one for its own escape.
    quoted = [shlex.quote(word).replace("\\%", "\\''%").replace("%", "\\%") for word in words]
    command = " ".join(["/usr/bin/env", *quoted])
    if len(command) > _LONGEST_CRON_COMMAND:
        export.say(
            "warning: some crons refuse a line this long. If yours does, export from a shell with fewer variables."
        )
    if export.is_sweep:
        return f"# Mails only failures and regressions.\n0 1 * * * {command} --replace --against previous --quiet"
    return f"# Silent while {export.plan.name} is well.\n@reboot {command}\n* * * * * {command}"


def shell(export: Export) -> str:
    return "\n".join(["#!/bin/sh", *export.exports(), f'exec {shlex.join(export.argv("up"))} "$@"'])


def _cluster_has_no_gpus() -> bool:
    """A login node seldom has any itself, so Slurm is asked."""
    result = commands.run(["sinfo", "--noheader", "--format=%G"], timeout=15)
    return result.returncode == 0 and "gpu" not in result.stdout


def _longest_job() -> str:
    """Return the default partition's limit. Without one, a job gets the site's default, which is often an hour."""
    result = commands.run(["sinfo", "--noheader", "--format=%P %l"], timeout=15)
    limit = re.search(r"^\S+\* +(\d[\d:-]*)", result.stdout, re.MULTILINE)
    return limit[1] if limit else "UNLIMITED"


def slurm(export: Export) -> str:
    ranks = export.plan.ranks
    wanted = ranks[0].gpus
    nodes = max(len(ranks), export.plan.replicas)
    directives = [f"--job-name={export.plan.name}", f"--nodes={nodes}", "--ntasks-per-node=1", "--exclusive"]
    directives += ["--mem=0", f"--time={_longest_job()}"]  # --exclusive alone does not give a node's memory.
    if wanted.count and not (wanted.optional and _cluster_has_no_gpus()):
        directives.append(f"--gpus-per-node={wanted.count}")
    lines = ["#!/bin/sh", *(f"#SBATCH {directive}" for directive in directives), *export.exports()]
    return "\n".join([*lines, f"exec {shlex.join(export.argv('up', '--foreground'))}"])


TARGETS = {"systemd": systemd, "cron": cron, "shell": shell, "slurm": slurm}


def _key_from_the_shell(composition: "Composition") -> str:
    plan, settings = composition.plan, composition.settings
    key = next((secret for secret in plan.secrets if secret.variable in ("API_KEY", plan.kind.api_key_variable)), None)
    if not key or key.origin == CALLER:
        return key.key if key else ""
    return ", ".join(sorted(settings.current[key.key].reads & settings.caller_reads.keys()))


def export(target: str, source: Source, alias: str, is_sweep: bool, say: Say) -> str:
    folder, name = Path(source.root), source.name
    is_sweep = is_sweep or (name in names.files_in(folder / "configs/sweeps") and name not in names.configs(folder))
    if is_sweep:
        spec = Spec.load(source)
        composition, name = sources.for_reading(spec.arms[0].source), spec.path
    else:
        composition = sources.for_reading(source)
        name = composition.plan.source.name
    plan = replace(composition.plan, name=run_name(alias or name))
    if any(text.endswith(f"={MASK}") for text in plan.source.sets):
        raise ConfigError("A secret given with --set would end up in the export. Put it in a file that the site uses.")
    if variable := _key_from_the_shell(composition):
        raise ConfigError(
            f"The API key comes from your shell ({variable}), so the export would start without it. "
            "Put it in a file that the site uses."
        )
    options = [name, "--root", source.root, *(("--site", source.site) if source.site else ())]
    options += [*(word for text in source.sets for word in ("--set", text)), *(("--name", alias) if alias else ())]
    text = TARGETS[target](Export(plan, options, is_sweep, say))
    for finding in composition.findings:
        say(str(finding))
    for secret in plan.secrets:
        if secret.origin == CALLER:
            say(f"warning: {secret.key} comes from your shell, and is not exported.")
    return text


def alert_rules() -> str:
    return files("launcher.oncall").joinpath("alerts.yml").read_text()
