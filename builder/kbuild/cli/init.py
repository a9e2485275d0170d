from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("init")
@click.argument("folder", default=".", metavar="[DIR]")
@click.option("--template", metavar="NAME", help="For a new project: cuda (the default) or tilelang.")
@click.option("--name", metavar="NAME", help="The name of a new project. Default: that of the folder.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Write a small project that builds as it is, or the recipe for an existing one."""
    from kbuild.ui import progress, setup

    progress.report(lambda notify, **given: kbuild.init(**given), request, setup.show_init, as_json)
    return PASSED
