"""The command line: one thin file per command. Whatever is slow to import is imported when a command runs."""

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn

import click

from kbuild.cli import (
    build,
    cache,
    compile,
    completion,
    diff,
    doctor,
    export,
    image,
    init,
    inspect,
    install,
    lock,
    plan,
    publish,
    release,
    reproduce,
    select,
    shell,
    sign,
    store,
    test,
    verify,
)
from kbuild.cli.exits import exit_code
from kbuild.cli.options import debug_option
from kbuild.errors import CannotCheckError, FailedError, KbuildError, UsageError, explained
from kbuild.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="kbuild")
@debug_option
def kbuild() -> None:
    """Build, check, test and publish CUDA kernel wheels for each GPU family.

    \b
    Exit codes: 0 passed, 1 failed, 2 wrong usage or configuration, 3 could not check.
    """


_COMMANDS = (
    init, lock, plan, build, compile, verify, inspect, diff, test, reproduce, export, sign, publish, release, select,
    install, store, doctor, shell, image, cache, completion,
)  # fmt: skip
for _module in _COMMANDS:
    kbuild.add_command(_module.command)
completion.teach(kbuild)


class _Stopped(BaseException):
    """A signal, raised so that every cleanup runs."""


def _stop(number: int, frame: object) -> NoReturn:
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: None)  # A second one must not cut the cleanup short.
    raise _Stopped(number)


def main() -> NoReturn:
    code = _run()
    # py-rattler's threads may still call into Python, which aborts an interpreter that is shutting down.
    # Ray waits there for a head that is gone.
    if {"rattler", "ray"} & sys.modules.keys():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(code)
    sys.exit(code)


def _run() -> int:
    # Importing makes many objects and no garbage. Looking for some takes a sixth of a short run.
    gc.set_threshold(100_000)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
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
        known = _explained(error)
        from kbuild.ui.errors import show_error

        own_arguments = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
        show_error(known, as_json="--json" in own_arguments, trace=error if state["debug"] else None)
        return exit_code(known.kind)


def _explained(error: Exception) -> KbuildError:
    if isinstance(error, KbuildError | OSError):
        return explained(error)
    if isinstance(error, click.ClickException):
        context = getattr(error, "ctx", None)
        return UsageError(error.format_message(), fix=f"see `{context.command_path if context else 'kbuild'} --help`")
    if isinstance(error, ModuleNotFoundError) and not (error.name or "kbuild").startswith("kbuild"):
        return CannotCheckError(
            f"this needs {error.name}, which is missing", fix="install kbuild with its dependencies"
        )
    return FailedError(f"a bug in kbuild: {error!r}", fix="run it again with --debug, and report the traceback")
