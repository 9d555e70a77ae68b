"""What a container sees of the host: the model, and the caches that keep weights and kernels between starts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.engines.flags import Flags
from launcher.host.containers import Container
from launcher.plan.model import Plan

_CACHE_INSIDE = Path("/root/.cache")
_HUB_SETTINGS = ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT", "TRANSFORMERS_OFFLINE")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE",
    "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR",
)  # fmt: skip


def _of_the_caller(plan: Plan, environ: Mapping[str, str]) -> dict[str, str]:
    """Another node has a caller's environment of its own, which cannot be seen from here."""
    seen = {} if _is_elsewhere(plan) else {**environ, **plan.inherited}
    return {name: value for name, value in seen.items() if name not in plan.unset}


def _is_elsewhere(plan: Plan) -> bool:
    return any(rank.node for rank in plan.ranks)


def variables_inside(plan: Plan, environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of the caller's variables that follow the engine into a container. Secrets travel apart."""
    caller, secret = _of_the_caller(plan, environ), {secret.variable for secret in plan.secrets}
    return plan.tuning | {name: caller[name] for name in _HUB_SETTINGS if name in caller and name not in secret}


def caches(plan: Plan, environ: Mapping[str, str]) -> dict[Path, Path]:
    """Return each cache's folder in the container, with its folder on the host. What the user mounts is left alone."""
    home = Path.home() / ".cache"
    found = {}
    if not _is_elsewhere(plan):
        found = {_CACHE_INSIDE / name: home / name for name in ("huggingface", plan.engine, "flashinfer")}
        if hub_home := _of_the_caller(plan, environ).get("HF_HOME"):
            found[_CACHE_INSIDE / "huggingface"] = Path(plan.folder, os.path.expanduser(hub_home))
    for folder in sorted(_named_caches(plan, environ)):
        if not any(map(folder.is_relative_to, found)):
            is_roots = folder.is_relative_to(_CACHE_INSIDE)
            found[folder] = home / folder.relative_to(_CACHE_INSIDE) if is_roots else folder
    theirs = plan.container.mount_points if plan.container else []
    return {inside: outside for inside, outside in found.items() if not any(map(inside.is_relative_to, theirs))}


def _named_caches(plan: Plan, environ: Mapping[str, str]) -> list[Path]:
    env, flags = (plan.ranks[0].env, plan.ranks[0].flags) if plan.ranks else ({}, Flags())
    env = variables_inside(plan, environ) | env
    named = [env.get(name, "") for name in (*_CACHE_VARIABLES, *plan.kind.cache_variables)]
    named += flags.values("download-dir")
    return [Path(folder) for folder in named if folder.startswith("/") and "${" not in folder]


def can_be_made(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and (nearest == folder or os.access(nearest, os.W_OK))


def make_caches(plan: Plan, environ: Mapping[str, str]) -> None:
    """Docker would make them as root's, and podman not at all."""
    for folder in caches(plan, environ).values():
        with suppress(OSError):  # It is then not mounted, which `check` warns of.
            folder.mkdir(parents=True, exist_ok=True)


def _linked(model: Path) -> Iterator[tuple[Path, Path]]:
    """Return where the model's links point in a container, and on the host. A hub snapshot is nothing but links."""
    for link in sorted(path for path in model.rglob("*") if path.is_symlink() and path.exists()):
        inside, outside = Path(os.path.normpath(link.parent / link.readlink())), link.resolve()
        if not inside.is_relative_to(model):
            is_blob = inside.parts[-2:] == outside.parts[-2:] == ("blobs", outside.name)
            yield (inside.parent, outside.parent) if is_blob else (inside, outside)


def _model(plan: Plan, container: Container) -> dict[Path, Path]:
    model, theirs = Path(plan.model), container.mount_points
    if not model.is_absolute() or model in theirs or not (_is_elsewhere(plan) or os.path.exists(model)):
        return {}
    linked = {} if _is_elsewhere(plan) else dict(_linked(model))
    return {model: model} | {at: source for at, source in linked.items() if not any(map(at.is_relative_to, theirs))}


def mounted(plan: Plan, container: Container, folder: Path, environ: Mapping[str, str]) -> Container:
    """Return the container with the caches, the model, the overlay and one folder of ours.

    It changes nothing: see `make_caches`.
    """
    kept = caches(replace(plan, container=container), environ)
    kept = {inside: outside for inside, outside in kept.items() if _is_elsewhere(plan) or can_be_made(outside)}
    mounts = [f"{outside}:{inside}" for inside, outside in kept.items()]
    mounts += [f"{outside}:{inside}:ro" for inside, outside in _model(plan, container).items() if inside not in kept]
    return replace(container, mounts=(*mounts, f"{folder}:{folder}", *(plan.overlay.mounts() if plan.overlay else ())))
