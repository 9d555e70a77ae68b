"""What a stored Plan lacks and must find again: its secrets and the environment that it ran in."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.config.names import Source
from launcher.config.secrets import CONTROL_KEY, MASK
from launcher.config.settings import COMMAND_LINE, Settings
from launcher.errors import ConfigError, LaunchError
from launcher.plan import guard, secret_flags
from launcher.plan.model import CALLER, SUPERVISOR, Plan, Secret
from launcher.plan.variables import contributes


def source_of(plan: Plan) -> Source:
    """Return the source from which to compose anew.

    A secret that was given with --set now has to come from the environment.
    """
    sets = []
    for text in plan.source.sets:
        key, _, value = text.partition("=")
        if value == MASK and key not in os.environ:
            raise ConfigError(f"The secret {key} was given with --set, and is not stored. Export {key}, and try again.")
        sets.append(f"{key}={os.environ[key]}" if value == MASK else text)
    return replace(plan.source, sets=tuple(sets))


def environment(plan: Plan) -> dict[str, str]:
    """This caller's environment, with the variables that bear on the engine as the first caller had them."""
    return {name: value for name, value in os.environ.items() if not contributes(name)} | plan.inherited


def secret_values(plan: Plan, still_running: Mapping[str, str] = {}) -> dict[str, str]:
    """Lost URLs for notifications are left empty: they are no reason to keep an engine down."""
    values = {}
    for secret in plan.secrets:
        value = still_running.get(secret.key) or next(filter(None, _candidates(plan, secret)), "")
        if not value and secret.program != SUPERVISOR:
            raise ConfigError(
                f"{plan.name} needs the secret {secret.key}, which came from {secret.origin} and is not there now. "
                f"Put it back, or export {secret.key}."
            )
        values[secret.key] = value
    return values


def _candidates(plan: Plan, secret: Secret) -> Iterator[str | None]:
    if secret.key == CONTROL_KEY:
        yield guard.new_control_key()
    if secret.origin not in (CALLER, COMMAND_LINE):
        environ = {**os.environ, **plan.inherited}
        with suppress(LaunchError):
            settings = Settings.load(plan.source, environ)
            if secret_flags.is_flag(secret):
                yield secret_flags.recovered(settings, plan, secret) or os.environ.get(secret.key)
                return
            yield settings.get(secret.key).replace(MASK, "")
        with suppress(LaunchError):  # The other files may be gone.
            alone = Settings(Path(plan.source.root), environ)
            alone.apply(Path(secret.origin))
            yield alone.get(secret.key)
    yield os.environ.get(secret.key) or os.environ.get(secret.variable)
