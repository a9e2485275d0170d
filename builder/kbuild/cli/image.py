from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("image")
@options.recipe_option
@options.cuda_option
@options.python_version_option
@click.option("--out", required=True, metavar="DIR", help="The folder for the Containerfile and its layers.")
@click.option("--ci", is_flag=True, help="Add kbuild itself, for jobs that can start no container.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Write the build context of the image of a lock."""
    from kbuild.ui import progress, setup

    progress.report(kbuild.image, request, setup.show_image, as_json)
    return PASSED
