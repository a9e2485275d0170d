from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import FAILED, PASSED


@click.command("compile")
@click.argument("file")
@options.recipe_option
@click.option(
    "--sm", multiple=True, metavar="SM", envvar="KBUILD_SM",
    help="A family, a GPU, one architecture (89, 100a), all or auto. Default: all.",
)  # fmt: skip
@click.option("--include", "-I", multiple=True, metavar="DIR", help="Look for headers here too.")
@click.option("--define", "-D", multiple=True, metavar="NAME[=VALUE]", help="Define a macro.")
@click.option("--option", multiple=True, metavar="FLAG", help="Pass a flag to NVRTC, such as `--option=-std=c++20`.")
@click.option("--kernel", multiple=True, metavar="NAME", help="Instantiate a template, such as `scan<float, 4>`.")
@click.option("--emit", multiple=True, metavar="KIND", help="Write the cubin, the ptx or the source.")
@click.option("--out", default=".", metavar="DIR", help="Where those go. Default: here.")
@options.runner_option
@options.host_python_option
@click.option("--no-cache", is_flag=True, envvar="KBUILD_NO_CACHE", help="Compile everything again.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Compile a CUDA file or a TileLang kernel with NVRTC, and show what each kernel takes."""
    from kbuild.ui import compiles, progress

    return PASSED if progress.report(kbuild.compile, request, compiles.show_compile, as_json).ok else FAILED
