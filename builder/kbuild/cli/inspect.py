from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import CANNOT_CHECK, FAILED, worst


@click.command("inspect")
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Show what is inside wheels."""
    from kbuild.ui import contents, progress

    report = progress.report(kbuild.inspect, request, contents.show_inspect, as_json, quiet=True)
    return worst(FAILED if wheel.damaged else CANNOT_CHECK for wheel in report.wheels if not wheel.readable)
