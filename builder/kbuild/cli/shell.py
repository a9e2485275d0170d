from typing import Any

import click

import kbuild
from kbuild.cli import options


@click.command("shell", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@options.selectors
@options.sandbox_options
@options.debug_option
def command(**request: Any) -> int:
    """Open the sandbox that a cell is built in."""
    from kbuild.ui.progress import Display

    with Display() as display:
        return kbuild.shell(**request, notify=display, on_ready=display.close)
