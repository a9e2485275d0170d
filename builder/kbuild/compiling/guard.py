"""Writes a wheel's import guard, which checks the machine when the package is imported."""

import ast
import codecs
import re

from kbuild import shipped
from kbuild.errors import UsageError
from kbuild.frameworks.base import Sdk
from kbuild.model.arch import capability_of, loaded_on
from kbuild.model.cells import known_families
from kbuild.model.gpus import ALL_CAPABILITIES, Capability
from kbuild.workspace.job import Job

MODULE = "_kbuild_guard"


def guard_module(job: Job, sdk: Sdk) -> bytes:
    """The module is written even if the guard is turned off, because packages load their library through it."""
    text = (shipped.FOLDER / "guard.py").read_text()
    if sdk.guard_file:
        text += "\n\n" + re.sub(r"(?m)^from kbuild\..*\n", "", (shipped.FOLDER / sdk.guard_file).read_text())
    if not job.recipe.wheel.guard:
        return text.encode()
    cell = job.cell
    # PTX with a suffix, such as 90a, runs on certain GPUs only. PTX without one runs on every later GPU.
    portable_ptx = [arch for arch in cell.ptx if arch.isdigit()]
    settings = {
        "wheel": job.wheel_name,
        "cuda": cell.cuda,
        "archs": cell.archs,
        "runs_on": _runs_on(cell.archs, tuple(arch for arch in cell.ptx if arch not in portable_ptx)),
        "jit_from": min(map(capability_of, portable_ptx), default=None) if cell.archs else (0, 0),
        "families": {name: _runs_on(family.archs, ()) for name, family in known_families(job.recipe).items()},
        **sdk.guard_settings(),
    }
    lines = "".join(f"    {key}={value!r},\n" for key, value in settings.items())
    return f"{text}\n\nBUILD.update(\n{lines})\nrun_checks()\n".encode()


def _runs_on(sass: tuple[str, ...], ptx: tuple[str, ...]) -> list[Capability]:
    return [gpu for gpu in ALL_CAPABILITIES if loaded_on(gpu, sass, ptx)]


def guarded_init(source: bytes, where: str, module: str = MODULE) -> bytes:
    """Make a package's `__init__.py` first import the guard, or another module of its own, unless it does already."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the guard cannot be added: {error}", where=where, fix="correct the file") from None
    if any(_imports(statement, module) for statement in statements):
        return source
    lines = source.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
    # The import must follow the comments at the top, the docstring and any `from __future__`.
    position = 0
    while position < len(lines) and lines[position].strip()[:1] in (b"#", b""):
        position += 1
    for statement in statements:
        match statement:
            case ast.ImportFrom(module="__future__"):
                position = statement.end_lineno or position
            case ast.Expr(ast.Constant()) if statement is statements[0]:
                position = statement.end_lineno or position
    head = b"".join(lines[:position])
    if head and not head.endswith(b"\n"):
        head += b"\n"
    return head + f"from . import {module}\n".encode() + b"".join(lines[position:])


def _imports(statement: ast.stmt, module: str) -> bool:
    if not isinstance(statement, ast.ImportFrom):
        return False
    return statement.module == module or any(alias.name == module for alias in statement.names)
