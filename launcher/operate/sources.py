"""From a name and its options to the files that it stands for."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config import names
from launcher.errors import ConfigError
from launcher.state import intent

if TYPE_CHECKING:
    from launcher.plan.compose import Composition


def source(
    name: str,
    root: Path | None,
    site: str | None,
    sets: list[str] | None = None,
    gpus: str | None = None,
    alias: str = "",
) -> names.Source:
    last = intent.of(alias or name)
    folder = names.find_root(root, last.root if last else "")
    return names.Source(name, str(folder), names.find_site(folder, site), overrides(sets, gpus))


def relocated(source: names.Source, root: Path | None, site: str | None) -> names.Source:
    """Return a run's source under `--root` and `--site`.

    What is not given stays, so another root needs the same site.
    """
    folder = names.find_root(root) if root else Path(source.root)
    if site:
        file = names.find_site(folder, site)
    elif source.site and (own := Path(source.site)).is_relative_to(source.root):
        file = str(folder / own.relative_to(source.root))
        if not os.path.exists(file):
            raise ConfigError(f"The run's site, {file}, does not exist. Name another with --site.")
    else:
        file = source.site
    return replace(source, root=str(folder), site=file)


def with_replicas(sets: list[str] | None, replicas: int | None) -> list[str]:
    return [*(sets or ()), *([] if replicas is None else [f"LAUNCH_REPLICAS={replicas}"])]


def overrides(sets: list[str] | None, gpus: str | None) -> tuple[str, ...]:
    return (*(sets or ()), *([f"LAUNCH_GPUS={gpus}"] if gpus else ()))


def composed(wanted: names.Source, name: str = "", to_run: bool = True) -> "Composition":
    """Compose a set-up as this state folder would run it, where a name keeps the door that it has."""
    from launcher.plan.compose import compose

    return compose(wanted, name, to_run, has_door=intent.has_door)


def for_reading(wanted: names.Source, name: str = "") -> "Composition":
    composition = composed(wanted, name, to_run=False)
    composition.findings.raise_errors()
    return composition


def where_from(composition: "Composition") -> str:
    """The default site usually just points at another, so that one is named."""
    wanted, layers = composition.plan.source, list(map(Path, composition.settings.layers))
    used = [path.stem for path in layers if path.parent == Path(wanted.root, "configs/sites")]
    default = used[-1] if used else "configs/site.env"
    return f"root {wanted.root}, site {default if wanted.site_name == 'site' else wanted.site_name}"
