"""Name → Settings → Plan, with every finding on the way."""

import math
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from launcher.config import secrets
from launcher.config.names import Source
from launcher.config.settings import COMMAND_LINE, Settings
from launcher.engines.flags import Flags, Option
from launcher.engines.installation import Installation
from launcher.engines.interface import Engine
from launcher.engines.location import Location
from launcher.engines.registry import DEFAULT, ENGINES
from launcher.errors import ConfigError, Finding, Findings
from launcher.host.containers import Container, with_last_mounts
from launcher.overlay.staging import Overlay
from launcher.overlay.tree import Tree
from launcher.plan import (
    checks,
    guard,
    options,
    overlays,
    ranks,
    replicas,
    secret_flags,
    services,
    standbys,
)
from launcher.plan.arguments import Arguments, Given
from launcher.plan.model import ENGINE, OwnCheck, Plan, Program
from launcher.plan.pairs import roles
from launcher.plan.pairs.checks import check_library
from launcher.plan.pairs.join import joined
from launcher.plan.variables import Variables

_RUN_NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,119}", re.ASCII)


class Composition(NamedTuple):
    plan: Plan
    settings: Settings
    arguments: Arguments
    variables: Variables
    installation: Installation

    @property
    def findings(self) -> Findings:
        return self.settings.findings


def run_name(name: str) -> str:
    """Return what a set-up's runs are called."""
    if name.endswith(".env") or "/" in name:
        name = re.sub(r"[^\w.+-]+", "_", Path(name).name.removesuffix(".env"), flags=re.ASCII).strip("._-+") or "env"
    return checked_name(name)


def checked_name(name: str) -> str:
    """It names files, so its characters are limited."""
    if not _RUN_NAME.fullmatch(name):
        raise ConfigError(f"{name[:130]!r} cannot name a run: use up to 120 letters, digits, '.', '_', '+' and '-'.")
    return name


def compose(
    source: Source, name: str = "", to_run: bool = True, has_door: Callable[[str], bool] = lambda name: False
) -> Composition:
    """Unless it is `to_run`, no node or image is contacted, nothing is staged, and placeholders only warn.

    `has_door` says whether a name is served behind a door now.
    """
    settings = Settings.load(source)
    if not (engines := roles.for_each_engine(settings)):
        return _of_one_engine(settings, source, name, to_run, has_door)
    options.check_names(settings)
    each = [_of_one_engine(given.settings, source, name, to_run, lambda name: False) for given in engines]
    parts = [roles.RolePlan(given, one.plan, one.installation) for given, one in zip(engines, each, strict=True)]
    for part in parts if to_run else ():
        check_library(settings, part)
    plan, decode = joined(settings, parts), each[-1]
    plan = replicas.with_door(settings, decode.arguments, plan, has_door(plan.name))
    for one in each:
        decode.variables.secret_values |= one.variables.secret_values
    settings.findings[:] = dict.fromkeys(settings.findings)
    return decode._replace(plan=plan, settings=settings)


def _of_one_engine(
    settings: Settings, source: Source, name: str, to_run: bool, has_door: Callable[[str], bool]
) -> Composition:
    findings, unfilled = settings.findings, checks.placeholders(settings)
    findings += [Finding("error" if to_run else "warning", *finding[1:]) for finding in unfilled]
    options.check_names(settings)
    location, hosts = engine_location(settings)
    engine, link = ENGINES[location.engine], location.link
    is_elsewhere = bool(location.node or location.container)
    if is_elsewhere and (findings.failed or not to_run):
        installation = location.remembered() or Installation(engine.name)
    else:
        installation = location.inspect()
    if installation.problem:
        title = f"{engine.title} {installation.version}".strip()
        findings.warn("", f"{title} could not be asked for its flags, so they are checked less: {installation.problem}")
    tree = Tree() if unfilled else overlays.read_tree(settings, location, installation.base, with_lock=to_run)
    catalogue = installation.known_flags()
    unseen = is_elsewhere and not catalogue.asked
    is_overlaid = any(settings.get(key).strip() for key in overlays.KEYS)
    arguments = Arguments(settings, engine, catalogue, may_be_patched=unseen or is_overlaid or catalogue.is_guess)
    variables = Variables(settings, engine, arguments.flag_of)
    model = _model(settings, arguments.keyed.get(engine.model_flag or "model"), not hosts, to_run)
    template = _engine_program(settings, engine, location, model, arguments, installation)
    speculation = engine.speculation(template.flags)
    template = template.with_flags(secret_flags.hide(settings, arguments, variables, template.flags))
    engine_ranks = ranks.read_ranks(settings, engine, arguments, variables, template, hosts, link)
    programs = services.in_start_order(settings, services.read_services(settings, variables), engine_ranks)
    port = arguments.value("port", str(engine.default_port))
    config = Path(source.name).resolve() if source.name.endswith(".env") else settings.root / "configs"
    checks_file, users_checks = _own_checks(settings)
    plan = Plan(
        name=checked_name(name) if name else run_name(source.name),
        source=_storable(source, settings),
        programs=programs,
        engine=engine.name,
        command=location.command,
        folder=str(settings.root if config.is_relative_to(settings.root) else config.parent),
        model=model,
        served_name=arguments.value("served-model-name", model),
        host=arguments.value("host", "127.0.0.1"),
        port=int(port) if port.isdigit() else 0,
        tls=bool(arguments.value("ssl-certfile")),
        router_url=settings.parse("LAUNCH_ROUTER_URL", options.url, ""),
        memory_fraction=float(arguments.value(engine.fraction_flag) or catalogue.memory_fraction),
        speculation=speculation,
        shutdown_timeout=float(arguments.value("shutdown-timeout", "0")),
        policy=options.read_policy(settings),
        container=location.container and replace(location.container, image_id=installation.image_id),
        overlay=Overlay(tree.hashes, tree.bases, installation.base) if tree.files else None,
        link=link,
        secrets=tuple(variables.secrets),
        inherited=variables.inherited,
        unset=tuple(variables.unset),
        world_size=math.prod(int(arguments.value(name, "1")) for name in engine.parallel_flags),
        hurries_stop=not (settings.get("LAUNCH_STOP_TIMEOUT") or any(map(arguments.given, engine.saving_flags))),
        checks=users_checks,
        checks_file=checks_file,
    )
    plan = replicas.with_door(settings, arguments, plan, has_door(plan.name))
    plan = standbys.with_standby(settings, arguments, plan, installation)
    plan = guard.with_guard(plan, variables)
    checks.check_support(settings, plan, variables, installation, is_overlaid)
    checks.check_variable_names(settings, variables, arguments, catalogue)
    checks.check_caller(settings, catalogue)
    checks.check_plan(settings, plan, variables, arguments)
    if not unseen and (to_run or not settings.get("LAUNCH_OVERLAY_LOCK")):
        mention = re.compile(engine.variable_prefix.encode() + rb"[A-Z0-9_]+")
        patched = {word.decode() for content in tree.files.values() for word in mention.findall(content)}
        read = {*catalogue.variables, *installation.mentioned, *patched}
        checks.check_unread(settings, variables, engine.variable_prefix, read, arguments.title)
    if plan.overlay and to_run:
        _stage(settings, plan.overlay, tree, location)
    return Composition(plan, settings, arguments, variables, installation)


def _own_checks(settings: Settings) -> tuple[str, tuple[OwnCheck, ...]]:
    if not settings.get("LAUNCH_VERIFY"):
        return "", ()
    from launcher.plan import own_checks  # Most starts do without YAML.

    return own_checks.of_settings(settings, "LAUNCH_VERIFY")


def _engine(name: str) -> Engine:
    if name.lower() not in ENGINES:
        raise ValueError(f"expected {' or '.join(ENGINES)}")
    return ENGINES[name.lower()]


def engine_location(settings: Settings) -> tuple[Location, list[str]]:
    """Return where rank 0's engine is, and the nodes of all ranks."""
    engine = settings.parse("LAUNCH_ENGINE", _engine, DEFAULT)
    hosts, link = ranks.read_nodes(settings)
    node, container = hosts[0] if hosts else "", None
    if image := settings.get("LAUNCH_IMAGE"):
        default = "podman" if not node and shutil.which("podman") and not shutil.which("docker") else "docker"
        client = options.locate_command(settings, "LAUNCH_CONTAINER_CMD", {}, not node, default)
        args = settings.parse("LAUNCH_CONTAINER_ARGS", options.command, (), True)
        container = Container(client, image, args=with_last_mounts(args))
    elif settings.get("LAUNCH_CONTAINER_ARGS"):
        settings.findings.warn(settings.where("LAUNCH_CONTAINER_ARGS"), "This does nothing without LAUNCH_IMAGE.")
    is_local = not (node or container)
    command = options.locate_command(
        settings, "LAUNCH_ENGINE_CMD", {"PATH": settings.get("PATH")}, is_local, engine.name
    )
    python_path = settings.get("PYTHONPATH", os.environ.get("PYTHONPATH", "") if is_local else "")
    return Location(engine.name, command, python_path, container, node, link), hosts


def _model(settings: Settings, given: Given | None, is_local: bool, to_run: bool) -> str:
    key = given.entry.key if given else "MODEL"
    if not (model := settings.get(key)):
        if not settings.findings.failed:
            where = settings.where(key) or f"{settings.label(Path(list(settings.layers)[-1]))}:1"
            report = settings.findings.error if to_run else settings.findings.warn
            report(where, "MODEL is not set. Name a model or a folder.")
    elif model.startswith("-"):
        settings.findings.error(settings.where(key), "MODEL cannot start with '-'.")
    elif is_local and ((path := options.locate(settings, key, model)).exists() or model.startswith((".", "~"))):
        return str(path) if "/" in model or (path / "config.json").exists() else model
    return model


def _engine_program(
    settings: Settings, engine: Engine, location: Location, model: str, arguments: Arguments, installation: Installation
) -> Program:
    """Return what all ranks have in common."""
    stop_timeout = None if "SHUTDOWN_TIMEOUT" in settings.current else options.read_policy(settings).stop_timeout
    defaults = [Option.of("host", "127.0.0.1"), Option.of("port", str(engine.default_port))]
    defaults += engine.default_options(installation, stop_timeout)
    flags, command = arguments.flags(defaults, without=engine.model_flag or "model"), (*location.command, "serve")
    if model and engine.model_flag:
        flags = Flags((Option.of(engine.model_flag, model), *flags.options))
    elif model:
        command = (*command, model)
    return Program(ENGINE, command, is_rank=True).with_flags(flags)


def _storable(source: Source, settings: Settings) -> Source:
    hidden = {entry.key for entry in settings.history if entry.file == COMMAND_LINE and settings.is_hidden(entry)}
    keys = [re.split(r"\+?=", text)[0] for text in source.sets]
    sets = (f"{key}={secrets.MASK}" if key in hidden else text for key, text in zip(keys, source.sets, strict=True))
    name = str(Path(source.name).resolve()) if source.name.endswith(".env") or "/" in source.name else source.name
    return replace(source, name=name, sets=tuple(sets))


def _stage(settings: Settings, overlay: Overlay, tree: Tree, location: Location) -> None:
    where = settings.where("LAUNCH_OVERLAYS") or settings.where("LAUNCH_OVERLAY_LOCK")
    try:
        if not overlay.base:
            raise ConfigError(f"Overlays need an installed {location.engine} package, and none was found.")
        if not location.container and overlay.base in map(os.path.dirname, location.command):
            raise ConfigError("The engine's package lies beside its script, so Python would pass the overlay by.")
        found = overlays.engine_files(location, overlay.base, list({*overlay.files, *overlay.bases}))
        overlay.check_bases(found)
    except ConfigError as error:
        settings.findings.error(where, str(error))
        return
    if not found and not overlay.bases:
        settings.findings.warn(
            where, f"The overlay replaces no file of the engine. Is {next(iter(overlay.files))} right?"
        )
    overlay.stage(tree.files)
