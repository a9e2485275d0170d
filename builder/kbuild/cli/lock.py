from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("lock")
@options.recipe_option
@click.option("--upgrade", is_flag=True, help="Solve again, and not only what the lock lacks.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Pin the toolchain and torch by sha256."""
    from kbuild.ui import progress, setup

    progress.report(kbuild.lock, request, setup.show_lock, as_json)
    return PASSED
