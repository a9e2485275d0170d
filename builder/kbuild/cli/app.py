"""The `kbuild` program: its list of commands, and how signals and errors become exit codes."""

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn

import click

from kbuild import ui
from kbuild.cli import building, checking, machine, publishing
from kbuild.cli.exits import exit_code
from kbuild.cli.options import debug
from kbuild.errors import CannotCheckError, FailedError, KbuildError, UsageError, explained
from kbuild.version import __version__

_AREAS = (building, checking, publishing, machine)
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.group(
    commands=[command for area in _AREAS for command in area.group.commands.values()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="kbuild")
@debug
def kbuild() -> None:
    """Build, check, test and publish CUDA kernel wheels for each GPU family.

    \b
    The exit code is 0 for a pass, 1 for a failure, 2 for wrong usage, and 3 if kbuild could not check.
    """


machine.add_completion(kbuild)


class _Stopped(BaseException):
    """A signal arrived. It is raised as an exception so that every cleanup runs."""


def _stop(number: int, frame: object) -> NoReturn:
    for other in _SIGNALS:
        signal.signal(other, lambda *_: None)  # A second signal must not cut the cleanup short.
    raise _Stopped(number)


def main() -> NoReturn:
    code = _run()
    # Skip the interpreter's shutdown. py-rattler's threads may still call into Python, which aborts it, and Ray waits
    # there for a head that may be gone.
    if {"rattler", "ray"} & sys.modules.keys():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(code)
    gc.freeze()  # Otherwise the shutdown searches every imported module for garbage.
    sys.exit(code)


def _run() -> int:
    # Importing makes many objects and no garbage, and looking for garbage would take a sixth of a short run.
    gc.set_threshold(100_000)
    for number in _SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(number, _stop)
    state = {"debug": False}
    try:
        return kbuild.main(prog_name="kbuild", standalone_mode=False, obj=state) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except _Stopped as stopped:
        click.echo("kbuild: interrupted", err=True)
        return 128 + int(stopped.args[0])
    except Exception as error:
        known = _as_kbuild_error(error)
        own_arguments = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
        ui.errors.show_error(known, as_json="--json" in own_arguments, trace=error if state["debug"] else None)
        return exit_code(known.kind)


def _as_kbuild_error(error: Exception) -> KbuildError:
    if isinstance(error, KbuildError | OSError):
        return explained(error)
    if isinstance(error, click.ClickException):
        context = getattr(error, "ctx", None)
        return UsageError(error.format_message(), fix=f"see `{context.command_path if context else 'kbuild'} --help`")
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("kbuild"):
        fix = "install kbuild with its dependencies"
        return CannotCheckError(f"this needs {error.name}, which is missing", fix=fix)
    return FailedError(f"a bug in kbuild: {error!r}", fix="run it again with --debug, and report the traceback")
