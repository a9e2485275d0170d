from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


class _Lines(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "text"
    envvar_list_splitter = "\n"


@click.command("plan")
@options.selectors
@click.option(
    "--format", "form", type=click.Choice(["github", "github-tests", "gitlab"]), metavar="NAME",
    help="Print CI jobs: github or github-tests, a matrix each, or gitlab, a child pipeline.",
)  # fmt: skip
@click.option(
    "--runs-on", multiple=True, metavar="KIND=LABELS", envvar="KBUILD_RUNS_ON", type=_Lines(),
    help="The CI runners that build for a CPU or test on a GPU: x86_64=big, h100=self-hosted,hopper.",
)  # fmt: skip
@options.reporting
def command(as_json: bool, form: str | None, runs_on: tuple[str, ...], **request: Any) -> int:
    """List the cells of the matrix and their wheels, or the CI jobs that make them."""
    if form and as_json:
        raise click.UsageError("--format and --json exclude each other")
    from kbuild.ui import progress, setup

    if form:
        setup.print_pipeline(kbuild.plan_pipeline(form, runs_on=runs_on, **request), as_yaml=form == "gitlab")
    else:
        progress.report(lambda notify, **given: kbuild.plan(**given), request, setup.show_plan, as_json, quiet=True)
    return PASSED
