from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("plan")
@options.selectors
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """List the cells of the matrix, and their wheels."""
    from kbuild.ui import progress, setup

    progress.report(lambda notify, **given: kbuild.plan(**given), request, setup.show_plan, as_json)
    return PASSED
