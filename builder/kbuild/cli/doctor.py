from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import CANNOT_CHECK, PASSED


@click.command("doctor")
@options.recipe_option
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Try each runner, and say how to mend this machine."""
    from kbuild.ui import progress, setup

    return PASSED if progress.report(kbuild.doctor, request, setup.show_doctor, as_json).can_build else CANNOT_CHECK
