from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import CANNOT_CHECK, FAILED, PASSED


@click.command("diff")
@click.argument("old")
@click.argument("new")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Show what changed. Exits with 1 if something was lost."""
    from kbuild.ui import contents, progress

    report = progress.report(kbuild.diff, request, contents.show_diff, as_json, quiet=True)
    return FAILED if report.lost else CANNOT_CHECK if report.unknown else PASSED
