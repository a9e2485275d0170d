from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem, get_completion_class

from kbuild.cli import options
from kbuild.model import gpus

_WORDS = {
    "sm": (*gpus.FAMILIES, "all", "auto"),
    "runner": ("auto", "bwrap", "podman", "docker", "inplace", "host"),
    "suite": ("cpu", "smoke", "bounded", "full"),
    "cpu": ("x86_64", "aarch64"),
    "template": ("cuda", "tilelang"),
}
_FILES = ("FILE", "PATH", "PYTHON", "URL", "WHEEL", "WHEEL...")


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]), metavar="SHELL")
@options.debug_option
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes kbuild's words in bash, zsh or fish."""
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "kbuild", "_KBUILD_COMPLETE").source())


def teach(command: click.Command) -> None:
    """Values are checked by the library and not by click, which therefore knows nothing of them."""
    for parameter in command.params:
        if words := _WORDS.get(parameter.name or ""):
            _offer(parameter, lambda start, words=words: [CompletionItem(w) for w in words if w.startswith(start)])  # type: ignore[misc]
        elif parameter.metavar == "DIR":
            _offer(parameter, lambda start: [CompletionItem(start, "dir")])
        elif parameter.metavar in _FILES or (isinstance(parameter, click.Argument) and parameter.type is click.STRING):
            _offer(parameter, lambda start: [CompletionItem(start, "file")])
    for each in command.commands.values() if isinstance(command, click.Group) else ():
        teach(each)


def _offer(parameter: click.Parameter, items: Callable[[str], Iterable[CompletionItem]]) -> None:
    parameter.shell_complete = lambda ctx, incomplete: list(items(incomplete))  # type: ignore[method-assign]
