from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("publish")
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
@options.store_option
@options.channel_option
@click.option("--untested", metavar="REASON", help="Publish code that has no passing receipt, and show why.")
@options.key_option(required=False)
@click.option("--max-size", metavar="SIZE", envvar="KBUILD_MAX_SIZE", help="Refuse a larger wheel, such as 500MB.")
@options.public_url_option
@click.option(
    "--repository-url", multiple=True, metavar="[LABEL=]URL", help="Upload to an index server, and not to a store."
)
@click.option("--index-url", multiple=True, metavar="[LABEL=]URL", help="Its index, if that is not at simple/.")
@click.option("--dry-run", is_flag=True, help="Check everything, and print the plan.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Check wheels and their receipts, and publish them."""
    from kbuild.ui import progress, stores

    if request["repository_url"]:
        source = click.get_current_context().get_parameter_source
        if source("store") == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError("--store and --repository-url exclude each other")
        # What the environment says of stores is not meant for this.
        request = {
            n: v for n, v in request.items() if n == "max_size" or source(n) != click.core.ParameterSource.ENVIRONMENT
        }
    progress.report(kbuild.publish, request, stores.show_publish, as_json, quiet=True)
    return PASSED
