"""Runs one of kbuild's TileLang scripts in the sandbox, and explains why it failed."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from kbuild import shipped
from kbuild.errors import FailedError
from kbuild.model import sandbox as paths
from kbuild.model.tilelang import VERSIONS
from kbuild.shipped.tilelang.forks import DONE
from kbuild.system.files import remove_tree
from kbuild.workspace.budget import Claim
from kbuild.workspace.job import Job
from kbuild.workspace.venv import Python
from kbuild.workspace.workspace import Workspace

Result = TypeVar("Result")

_PEAK_MEMORY = 1 << 30
_RESULTS = "lowered"
_SCRIPTS = "tilelang/scripts"
_VARIABLES = (
    "PYTHONHASHSEED=0",
    "PYTHONDONTWRITEBYTECODE=1",
    "PYTHONUNBUFFERED=1",
    "TILELANG_DISABLE_CACHE=1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK=1",
)
# The scripts are a package, so that their names cannot hide a project's own modules.
_START = "import sys; sys.path[0] = sys.argv[1]; from _kbuild_tilelang.forks import main; main(*sys.argv[2:])"


class Script(Struct, frozen=True, kw_only=True):
    name: str
    request: Mapping[str, Any]
    status: str
    most_processes: int


class Failure(Struct, frozen=True, kw_only=True):
    subject: int | str  # The task's position or the call's text. It is empty if no call was reached.
    output: str = ""
    crashed: bool = False
    unsupported: str = ""  # The project does this, and kbuild cannot compile it.
    fix: str = ""
    missing_module: str = ""
    incomplete_module: str = ""  # This module lacks a name that was asked of it.


class ScriptFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def stage_path(workspace: Workspace) -> str:
    return f"{workspace.path(paths.BUILD)}/stage"


def run_script(workspace: Workspace, python: Python, script: Script, take: Callable[[str], None]) -> None:
    """`take` gets the name of each result when it is ready."""
    remove_tree(workspace.build_folder / _RESULTS)
    (workspace.build_folder / _RESULTS).mkdir()
    request = {
        "version": workspace.job.recipe.tilelang.version,
        "sources": workspace.project_path,
        "results": f"{workspace.path(paths.BUILD)}/{_RESULTS}",
        "own_folders": [f"{workspace.path(paths.SOURCES)}/", f"{stage_path(workspace)}/"],
        **script.request,
    }
    for path in (shipped.FOLDER / "tilelang").glob("*.py"):
        workspace.put_tool(f"{_SCRIPTS}/_kbuild_tilelang/{path.name}", path.read_bytes())
    workspace.put_tool(f"{_SCRIPTS}/_kbuild_tilelang/request.json", msgspec.json.encode(request))

    def on_line(line: str) -> None:
        if line.startswith(DONE):
            name, done, total = line.removeprefix(DONE).split()
            take(name)
            workspace.progress(script.status, int(done), int(total))

    session = workspace.session
    command = ["env", *_VARIABLES, python.executable, "-c", _START, f"{workspace.path(paths.TOOLS)}/{_SCRIPTS}"]
    with session.budget.slot(Claim(_PEAK_MEMORY, most_threads=script.most_processes), session.cancel) as processes:
        workspace.progress(script.status)
        result = workspace.run([*command, script.name, str(processes)], on_line)
    if result.ok:
        return
    if (workspace.build_folder / _RESULTS / "failure.json").exists():
        failure = read_result(workspace, "failure", Failure)
        if failure.crashed:
            failure = msgspec.structs.replace(failure, output=f"{result.tail()}\nTileLang crashed, or was killed")
        raise ScriptFailed(failure)
    install = f"install tilelang=={workspace.job.recipe.tilelang.version} for the interpreter of --python"
    fix = "check build.requires" if workspace.job.hermetic else install
    raise FailedError("TileLang does not start", fix=workspace.disk_fix(result.stdout) or fix, output=result.tail())


def read_result(workspace: Workspace, name: str, kind: type[Result]) -> Result:
    """The project's code ran beside the script, so a link in place of a result must lead nowhere."""
    folder = workspace.build_folder.resolve() / _RESULTS
    path = folder / f"{name}.json"
    if path.resolve().parent != folder or not path.is_file():
        raise FailedError("TileLang stopped without a result", fix="see whether the project's code ends the process")
    return msgspec.json.decode(path.read_bytes(), type=kind)


def explain(workspace: Workspace, failure: Failure, message: str, where: object) -> FailedError:
    """`message` says what could not be done. The cause is added to it, if it is known."""
    cause, fix = _cause_of(workspace.job, failure)
    output = _with_source_paths(workspace, failure.output.strip("\n"))
    return FailedError(f"{message}: {cause}" if cause else message, where=where, fix=fix, output=output)


def _cause_of(job: Job, failure: Failure) -> tuple[str, str]:
    version = job.recipe.tilelang.version
    module = failure.missing_module or failure.incomplete_module
    if failure.unsupported:
        return failure.unsupported, failure.fix
    if module.partition(".")[0] in ("tilelang", "tvm"):
        cause = f"tilelang {version} has no module {module}"
        if failure.incomplete_module:
            cause = f"{module} lacks that name in tilelang {version}"
        for other, facts in VERSIONS.items():
            if failure.missing_module in facts.own_modules:
                return cause, f'set tilelang.version = "{other}", which has it'
        others = ", ".join(other for other in VERSIONS if other != version)
        return cause, f"check the spelling, or set tilelang.version to the one that the code was written for: {others}"
    if failure.missing_module:
        fix = "list the package in build.requires, or your own file in project.include"
        return f"there is no module {module}", fix
    if "NVIDIA driver" in failure.output:
        fix = 'there is no GPU here, so take device facts as arguments, such as "{sm_count}"'
        if job.recipe.tilelang.specialisations:
            fix = 'there is no GPU here, so call only the factories, and create any tensors with device="meta"'
        return "", fix
    return "", "fix the factory, or its arguments" if failure.subject != "" else "fix the error above"


def _with_source_paths(workspace: Workspace, output: str) -> str:
    """A package is imported from its staged wheel, and the user wants to see the files that it was copied from."""
    stage = stage_path(workspace)
    for folder in ("", "src/", "python/"):
        for name in workspace.sources.files:
            member = name.removeprefix(workspace.job.project.prefix + folder)
            output = output.replace(f'"{stage}/{member}"', f'"{workspace.path(paths.SOURCES)}/{name}"')
    return workspace.with_users_paths(output)
