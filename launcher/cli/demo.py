"""`launch demo`."""

import typer

from launcher.cli.output import say

demo = typer.Typer(no_args_is_help=True, help="The bundled engine.\n\nExample: launch demo install")


@demo.command()
def install() -> None:
    """Install vLLM and a small model for the demo site, in an environment of their own. Safe to repeat.

    Example: launch demo install
    """
    from launcher.demo.install import install
    from launcher.plan.machine import demo_dir, free_disk

    install(demo_dir().absolute(), free_disk(demo_dir().absolute()), say)
