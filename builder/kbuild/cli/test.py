from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import BY_VERDICT


@click.command("test")
@click.argument("wheel")
@click.option(
    "--suite", default="smoke", metavar="NAME", envvar="KBUILD_SUITE", help="cpu, smoke (the default), bounded or full."
)
@click.option("--python", metavar="PATH", help="The interpreter to test under, and to borrow torch from.")
@click.option("--fresh-torch", is_flag=True, help="Install the locked torch, and borrow none.")
@click.option("--timeout", type=click.IntRange(1), metavar="SECONDS", help="When the suite counts as hung.")
@click.option("--sm", metavar="SM", help="The kind of GPU to test on. Default: the first that fits.")
@options.ray_option
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Test a wheel in a throwaway environment, and write a receipt."""
    from kbuild.ui import builds, progress

    return BY_VERDICT[progress.report(kbuild.test, request, builds.show_test, as_json).receipt.verdict]
