"""Options that several commands take, and the Source that they name."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from launcher.config import names
from launcher.errors import ConfigError

if TYPE_CHECKING:
    from launcher.plan.compose import Composition

T = TypeVar("T")


def _complete_setups(ctx: typer.Context, incomplete: str) -> list[str]:
    return names.completions(names.find_root(ctx.params.get("root")), incomplete)


def _complete_runs(incomplete: str) -> list[str]:
    from launcher.operate import intent

    return [wish.name for wish in intent.every() if wish.name.startswith(incomplete)]


Name = Annotated[
    str, typer.Argument(help="A config with profiles (D-kv6-lazy), or a .env file.", autocompletion=_complete_setups)
]
Names = Annotated[list[str] | None, typer.Argument(help="Default: every config.", autocompletion=_complete_setups)]
Running = Annotated[
    str | None, typer.Argument(help="May be left out where only one thing runs.", autocompletion=_complete_runs)
]
Root = Annotated[Path | None, typer.Option("--root", help="The folder that holds configs/ and profiles/.")]
Site = Annotated[str | None, typer.Option("--site", help="A file in configs/sites/.")]
# Scripts pass the same --root and --site to every command. Those that act on the state folder have no use for them.
AnyRoot = Annotated[str | None, typer.Option("--root", hidden=True)]
AnySite = Annotated[str | None, typer.Option("--site", hidden=True)]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. May be repeated.")]
Gpus = Annotated[str | None, typer.Option("--gpus", help="auto, auto:N, 4-7, 0,2, UUIDs or none.")]
Alias = Annotated[str, typer.Option("--name", help="Run it under another name.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Now = Annotated[bool, typer.Option("--now", help="Do not wait for requests in flight.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return without waiting for the first token.")]
Replace = Annotated[bool, typer.Option("--replace", help="Take the port and GPUs from the runs that hold them.")]


def source(
    name: str,
    root: Path | None,
    site: str | None,
    sets: list[str] | None = None,
    gpus: str | None = None,
    alias: str = "",
) -> names.Source:
    from launcher.operate import intent

    last = intent.of(alias or name)
    folder = names.find_root(root, last.root if last else "")
    return names.Source(name, str(folder), names.find_site(folder, site), overrides(sets, gpus))


def overrides(sets: list[str] | None, gpus: str | None) -> tuple[str, ...]:
    return (*(sets or ()), *([f"LAUNCH_GPUS={gpus}"] if gpus else ()))


def for_reading(wanted: names.Source) -> "Composition":
    from launcher.plan.compose import compose

    composition = compose(wanted, to_run=False)
    composition.findings.raise_errors()
    return composition


def parsed(option: str, text: str, parser: Callable[[str], T]) -> T:
    try:
        return parser(text)
    except ValueError as error:
        raise ConfigError(f"{option} {text}: {error}.") from None


def where_from(composition: "Composition") -> str:
    """The default site usually just points at another, so that one is named."""
    wanted, layers = composition.plan.source, list(map(Path, composition.settings.layers))
    used = [path.stem for path in layers if path.parent == Path(wanted.root, "configs/sites")]
    return f"root {wanted.root}, site {used[-1] if used and wanted.site_name == 'site' else wanted.site_name}"
