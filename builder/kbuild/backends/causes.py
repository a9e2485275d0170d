"""Explains a failed build. A fix is given only if the build's own error, or a check of the project, supports it."""

import os
import re
from pathlib import Path

from kbuild.backends.cuda_libraries import missing_library
from kbuild.errors import FailedError, KbuildError
from kbuild.model import sandbox as paths
from kbuild.recipe.third_party import unfilled_submodules
from kbuild.workspace.job import Job
from kbuild.workspace.third_party import IncompleteLockError, missing_source
from kbuild.workspace.workspace import Workspace

NO_GUESS = "fix the first error above"
_OFFLINE = re.compile(
    r"name resolution|resolve host|Name or service not known|Network is unreachable|URLError|NameResolutionError"
    r"|No address associated with hostname|Connection refused|Could(n't| not) connect|[Ff]ailed to (clone|connect)"
    r"|Each download failed|could not find git for clone|No module named pip\b"
    r"|(curl|wget)(: command not found|: not found|'$)",
    re.M,
)
_MISSING_FILE = re.compile(
    r"No such file or directory: '([^'\n]+)'|fatal error: (\S+): No such file|error: (\S+): No such file"
    r"|Cannot find source file:\s+(\S+)|given source\s+\"([^\"]+)\"\s+which\s+is\s+not|ninja: error: '([^']+)', needed"
    r"|could not find requested file:\s+(\S+)|source directory\s+(\S+)\s+does not contain a CMakeLists"
)
_MOST_FOLDERS_SEARCHED = 20_000

Cause = tuple[str, str]  # This is the message and the fix. An empty message leaves the backend's own.


def explained_failure(
    workspace: Workspace, message: str, output: str, log: str = "", own: Cause | None = None, where: object = ""
) -> KbuildError:
    """`output` is the build's first error, and `own` is the cause that the backend has found for it."""
    job = workspace.job
    if wanted := missing_source(workspace.build_folder):
        return IncompleteLockError(job, f"the source {wanted.name} ({wanted.origin.location})")
    known = workspace.disk_fix(output) or workspace.tools.sdk.explain(output, log)
    cause = ("", known) if known else _empty_submodule(job, output) or own or _cause_in(job, output)
    said, fix = cause or ("", NO_GUESS)
    return FailedError(said or message, where=where, fix=fix, output=workspace.with_users_paths(output))


def cmake_error(output: str) -> str:
    """Return CMake's first error, with its call stack."""
    found = re.search(r"(?ms)^CMake Error.*?(?=^CMake (Error|Warning)|^-- |\Z)", output)
    return found[0].strip() if found else ""


def _cause_in(job: Job, output: str) -> Cause | None:
    for name in job.sources.files:
        # CMake takes a semicolon for the end of a name, so its error shows only the part before or after it.
        if ";" in name and "CMake Error" in output and any(f"{part}\n" in output for part in name.split(";") if part):
            return f"CMake cannot use {name}, because its path holds the character ;", "rename it"
    if job.hermetic and (cause := missing_library(job, output)):
        return cause
    if job.hermetic and _OFFLINE.search(output):
        return "the project tries to download during its build, and the build has no network", (
            "list a Python package in build.requires, a conda-forge one in build.headers, and other files under"
            " [sources]. If the project needs to be told where they are, use build.env or build.defines"
        )
    if "Read-only file system" in output:
        return "", "the sources are read-only: write generated files under CMAKE_BINARY_DIR"
    if found := re.search(r'package configuration file provided by\s+"(\S+)"|Could NOT find (\S+)', output):
        fix = "list its conda-forge package in build.headers, or its Python package in build.requires"
        return f"the build needs {found[1] or found[2]}, which CMake does not find", fix
    if found := re.search(r"cannot find -l(\S+?):?\s", output):
        return f"the linker finds no lib{found[1]}", "list the conda-forge package that has it in build.headers"
    if found := _MISSING_FILE.search(output):
        return _missing_file(job, next(filter(None, found.groups())), is_header=bool(found[2]))
    return None


def _empty_submodule(job: Job, output: str) -> Cause | None:
    """An empty submodule is blamed only if the error names it, or names a header in a folder of its name."""
    for path in unfilled_submodules(job.project, job.lock.sources if job.lock else ()):
        name = re.escape(path.rpartition("/")[2])
        if path in output or re.search(rf"fatal error: {name}[/.]|git\W+submodule", output, re.I):
            fix = f"run `kbuild lock` or `git submodule update --init`, or add a source with at = '{path}'"
            return f"the submodule {path} is empty", fix
    return None


def _missing_file(job: Job, name: str, *, is_header: bool) -> Cause | None:
    project = job.project
    path = os.path.normpath(name)
    if Path(path).is_absolute() and not path.startswith(f"{paths.SOURCES}/"):
        # The sources are two folders below the sandbox's top, so ".." from them leads to one of these.
        above = {f"{paths.WORK}/": project.root.parents[:1], "/": project.root.parents[1:3]}
        prefix = next(prefix for prefix in above if path.startswith(prefix))
        for root in above[prefix]:
            if root != root.parent and (root / path.removeprefix(prefix)).exists():
                fix = f'set project.root = "{os.path.relpath(root, project.recipe_path.parent)}"'
                return f"the project reads {root / path.removeprefix(prefix)}, which is above its folder", fix
        return None
    if left_out := _left_out(job, path.removeprefix(f"{paths.SOURCES}/")):
        is_hidden = any(part.startswith(".") for part in left_out.split("/"))
        fix = f'add "!{left_out}" to project.exclude' if is_hidden else "check project.include and project.exclude"
        return f"the build does not see {left_out}, which the project has", fix
    if is_header:
        return "", f"if {name} is another library's, list it in build.headers by its conda-forge name, or in [sources]"
    return None


def _left_out(job: Job, name: str) -> str | None:
    """Find a file or folder of the project whose path ends in `name`, and which is not among the sources."""
    root = job.project.root
    for count, (parent, folders, _) in enumerate(os.walk(root)):
        if count > _MOST_FOLDERS_SEARCHED:
            break
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        found = os.path.relpath(Path(parent, name), root)
        if Path(parent, name).exists() and not any(f"{seen}/".startswith(f"{found}/") for seen in job.sources.files):
            return None if found.startswith("..") or found == "." else found
    return None
