from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import CANNOT_CHECK, FAILED, PASSED


@click.command("select")
@click.argument("name")
@options.store_option
@options.channel_option
@click.option("--fleet", metavar="FILE", help="Answer for each of its machines, and not for this one.")
@options.target_options
@click.option("--requirements", is_flag=True, help="Print lines for a requirements file, pinned by hash.")
@options.reporting
def command(as_json: bool, requirements: bool, **request: Any) -> int:
    """Say which stored wheel fits. NAME may have a version: `acme==1.2`."""
    from kbuild.ui import progress, stores

    show = stores.show_requirements if requirements else stores.show_select
    report = progress.report(kbuild.select, request, show, as_json)
    return FAILED if report.rejected.keys() - set(report.unknown) else CANNOT_CHECK if report.unknown else PASSED
