"""Runs a command with TileLang's factories under observation, and adds their calls to a list of specialisations."""

import ast
import contextlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kbuild import shipped
from kbuild.errors import UsageError
from kbuild.model.tilelang import Recorded
from kbuild.system.files import write_atomic

_PACKAGE = "_kbuild_recorder"
_HEADER = '"""kbuild compiles each call of a factory in this file. `kbuild record` adds to it, and so can you."""\n'
_NOT_SHIPPED = re.compile(r"(test|example|benchmark|doc)s?")
_STDERR = 2


def run_recorded(command: Sequence[str]) -> tuple[int, list[Recorded]]:
    """Return the exit code, and the distinct calls of every Python process that the command started."""
    with tempfile.TemporaryDirectory(prefix="kbuild-record-") as scratch:
        hook = Path(scratch, "hook")
        shutil.copytree(shipped.FOLDER / "tilelang", hook / _PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
        (hook / "sitecustomize.py").write_text(f"from {_PACKAGE}.record import install\n\ninstall()\n")
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")])),
            "KBUILD_RECORD_TO": scratch,
            # An installed wheel would otherwise answer the calls that it holds before they were seen.
            "KBUILD_TILELANG_JIT": "always",
        }
        try:
            # kbuild's standard output holds only its report.
            code = subprocess.call(command, env=os.environ | variables, stdout=_STDERR)
        except OSError as error:
            raise UsageError(f"{command[0]} cannot be run: {error.strerror}", fix="check the command") from None
        calls = set()
        for path in Path(scratch).glob("*.jsonl"):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError):  # A process that was killed may leave half a line.
                    calls.add(msgspec.json.decode(line, type=Recorded))
    return code, sorted(calls, key=lambda call: (call.module, call.imports, call.line, call.name, call.problem))


def problem_with(call: Recorded, sources: Sequence[str]) -> str:
    """Say why a call cannot go into the list. Only the factories of the project's own packages can."""
    path = call.module.replace(".", "/")
    endings = (f"/{path}/__init__.py", f"/{path}.py") if "/" in path else (f"/{path}/__init__.py",)
    is_own = any(f"/{name}".endswith(endings) for name in sources)
    if not is_own or _NOT_SHIPPED.fullmatch(path.partition("/")[0]):
        return "it is not in one of the project's packages"
    return call.problem


def check_list(path: Path) -> None:
    """Refuse a list that cannot be added to, before a long run is spent on it."""
    if path.exists():
        _calls_in(path.read_bytes(), path)


def add_to_list(path: Path, calls: Sequence[Recorded]) -> tuple[str, ...]:
    """Append the calls that the file lacks, and return their lines. What the file holds already stays as it is."""
    text = path.read_bytes() if path.exists() else _HEADER.encode()
    present = _calls_in(text, path)
    new = [call for call in calls if (call.module, ast.dump(ast.parse(call.line).body[0])) not in present]
    newline = "\r\n" if b"\r\n" in text else "\n"
    lines = [] if text.endswith(b"\n") else [""]
    # Each group repeats its imports, because two modules may have factories of the same name.
    for _, grouped in itertools.groupby(new, key=lambda call: call.module):
        group = list(grouped)
        imports = {line for call in group for line in call.imports}
        lines += ["", *sorted(imports, key=lambda line: (line.startswith("from"), line)), ""]
        lines += sorted(call.line for call in group)
    if new:
        write_atomic(path, text + "".join(line + newline for line in lines).encode())
    return tuple(call.line for call in new)


def _calls_in(text: bytes, path: Path) -> set[tuple[str, str]]:
    """Return each plain call of an imported name with that name's module, in a form that ignores its formatting."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the list is not valid Python: {error}", where=path, fix="correct the file") from None
    modules: dict[str, str] = {}
    found = set()
    for statement in statements:
        match statement:
            case ast.ImportFrom(module=str(module), names=names):
                modules |= {alias.asname or alias.name: module for alias in names}
            case ast.Expr(ast.Call(func=ast.Name(id=name))) if name in modules:
                found.add((modules[name], ast.dump(statement)))
    return found
