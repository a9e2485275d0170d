from pathlib import Path
from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import BY_VERDICT


@click.command("verify")
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
@click.option("--fleet", metavar="FILE", envvar="KBUILD_FLEET", help="The machines to run on, or `local` for this one.")
@click.option("--torch", metavar="PATH", help="An environment or torch wheel to resolve torch's symbols against.")
@click.option(
    "--sm", multiple=True, metavar="SM", help="An SM, a GPU, all or auto, that the wheels must hold code for."
)
@click.option("--allow", multiple=True, metavar="CODE[:GLOB]", help="Waive a finding. It stays in the report.")
@click.option("--strict", is_flag=True, envvar="KBUILD_STRICT", help="Fail on warnings too.")
@options.trust_option
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write JUnit XML.")
@options.reporting
def command(as_json: bool, junit: Path | None, **request: Any) -> int:
    """Check whether wheels will load and launch. Any wheels."""
    from kbuild.ui import ci, findings, progress

    def verify(**given: Any) -> Any:
        report = kbuild.verify(**given)
        if junit:  # First, so that a failure to write it is the only document on stdout.
            ci.write_junit(report, junit)
        return report

    report = progress.report(verify, request, findings.show_verify, as_json, quiet=True)
    ci.annotate(report, as_json=as_json)
    return BY_VERDICT[report.verdict]
