from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("publish")
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
@options.publishing
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Check wheels and their receipts, and publish them."""
    from kbuild.ui import progress, stores

    progress.report(kbuild.publish, options.for_one_destination(request), stores.show_publish, as_json, quiet=True)
    return PASSED
