"""`kbuild record` writes a TileLang package's list of specialisations, from the kernels that a real run uses."""

from collections.abc import Sequence

from msgspec import Struct

from kbuild.backends.tilelang.recording import add_to_list, check_list, problem_with, run_recorded
from kbuild.errors import FailedError, UsageError
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike
from kbuild.planning.load import load_project
from kbuild.recipe.sources import scan_sources


class RecordReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    file: str
    exit_code: int  # This is the command's own.
    calls: int  # The number of distinct calls that a list can hold.
    added: tuple[str, ...]
    left_out: dict[str, str]  # The factories with calls that could not be listed, each with the reason.


def record(command: Sequence[str], recipe: PathLike | None = None, *, notify: Listener = ignore) -> RecordReport:
    """Run `command` on this machine, and add the calls that it makes to the file of tilelang.specialisations."""
    project = load_project(recipe)
    if not project.recipe.tilelang.specialisations:
        fix = 'set tilelang.specialisations = "specialisations.py", with build.backend = "pep517"'
        raise UsageError("the recipe names no list of specialisations", where=project.recipe_path, fix=fix)
    if not command:
        raise UsageError("there is no command to run", fix="give one, as in `kbuild record -- pytest tests`")
    path = project.folder / project.recipe.tilelang.specialisations
    check_list(path)
    sources = list(scan_sources(project).files)
    exit_code, calls = run_recorded(command)
    if not calls:
        fix = "run Python without -I, -E or -S, in a program that calls a @tilelang.jit factory"
        if exit_code:
            fix = "fix the command's own error above"
        raise FailedError(f"the command exited with {exit_code}, and no call of a factory was seen", fix=fix)
    left_out = {}
    listable = []
    for call in calls:
        if problem := problem_with(call, sources):
            left_out[f"{call.module}.{call.name}"] = problem
        else:
            listable.append(call)
    added = add_to_list(path, listable)
    return RecordReport(file=str(path), exit_code=exit_code, calls=len(listable), added=added, left_out=left_out)
