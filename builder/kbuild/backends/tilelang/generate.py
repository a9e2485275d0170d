"""Generates the sources that `kbuild_add_extension(... TILELANG)` compiles."""

import re
from pathlib import PurePosixPath

from kbuild.backends.tilelang.binding import binding_lines, fakes_lines
from kbuild.backends.tilelang.launcher import MACRO, launcher_lines
from kbuild.backends.tilelang.lowering import lower
from kbuild.backends.tilelang.operators import Specialisation, group_operators
from kbuild.errors import FailedError
from kbuild.model.tilelang import plan_tasks
from kbuild.workspace.workspace import Workspace


def generate(workspace: Workspace) -> None:
    """Write the sources into tools/tilelang. A file that comes out the same keeps its time, so Ninja skips it."""
    job = workspace.job
    operators = group_operators(job.recipe, lower(workspace, list(plan_tasks(job.recipe, job.cell))))
    specs = [spec for group in operators.values() for spec in group]
    namespace = PurePosixPath(job.recipe.project.packages[0]).name
    files = {f"{spec.unit}.cu": launcher_lines(spec) for spec in specs}
    files["operators.cpp"] = binding_lines(namespace, job.cell, operators)
    files["fakes.py"] = fakes_lines(namespace, operators)
    files["Sources.cmake"] = (_cmake_line(spec, job.cell.archs) for spec in specs)
    workspace.ship("tilelang/arithmetic.h", "tilelang/binding.h", "tilelang/launcher.h")
    for name, lines in files.items():
        workspace.put_tool(f"tilelang/{name}", "".join(f"{line}\n" for line in lines).encode())
    for path in (workspace.folder / "tools" / "tilelang").glob("*.cu"):
        if path.name not in files:
            path.unlink()


def _cmake_line(spec: Specialisation, archs: tuple[str, ...]) -> str:
    options = [f"-I{folder}" for folder in spec.lowered.includes]
    options += [flag for flag in spec.lowered.flags if not MACRO.fullmatch(flag)]
    # CMake, the shell or nvcc would give other characters a meaning.
    if unsafe := [option for option in options if not re.fullmatch(r"[\w=.,:+/@ -]+", option)]:
        message = f"{spec.task.call} is to be compiled with {unsafe[0]}, which cannot be passed on"
        raise FailedError(message, fix="use letters, digits and = . , : + / @ - in flags other than -D")
    limit = "" if tuple(spec.archs) == archs else f" SM {' '.join(spec.archs)}"
    return f'_kbuild_tilelang_source({spec.unit}.cu "{";".join(options)}"{limit})'
