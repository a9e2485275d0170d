"""What a project with its own build says of itself, read without running any of its code."""

import ast
import configparser
import contextlib
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kbuild.formats.toml import TomlFile
from kbuild.model.cells import UNKNOWN

BUILD_FILES = ("pyproject.toml", "setup.py")
_MOST_BYTES = 4 << 20


class BuildSystem(Struct, frozen=True, rename="kebab"):
    """The defaults are PEP 517's, for a project that has only a setup.py."""

    requires: tuple[str, ...] = ("setuptools>=40.8.0",)
    build_backend: str = "setuptools.build_meta:__legacy__"
    backend_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declared:
    name: str  # Either may be UNKNOWN. The backend has the last word on both.
    version: str
    system: BuildSystem
    dependencies: tuple[Requirement, ...]  # Those that are written out.


def read_declared(folder: Path) -> Declared:
    file = TomlFile(folder / "pyproject.toml", "project file") if (folder / "pyproject.toml").is_file() else None
    table = file.data.get("project") if file else None
    sources = [
        table if isinstance(table, dict) else {},
        _setup_arguments(folder),
        _setup_cfg(folder),
        _pkg_info(folder),
    ]
    dependencies = sources[0].get("dependencies") or sources[1].get("install_requires")
    return Declared(
        name=_first_valid((each.get("name") for each in sources), lambda text: canonicalize_name(text, validate=True)),
        version=_first_valid((each.get("version") for each in sources), Version),
        system=_build_system(file) if file else BuildSystem(),
        dependencies=tuple(valid_requirements(dependencies if isinstance(dependencies, list) else ())),
    )


def valid_requirements(lines: Iterable[object]) -> list[Requirement]:
    found = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(str(line)))
    return found


def parse_python(path: Path) -> ast.Module:
    """Empty where the file is missing, huge, or not Python that this interpreter reads."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if path.stat().st_size <= _MOST_BYTES:
            return ast.parse(path.read_bytes())
    return ast.Module([], [])


def _build_system(file: TomlFile) -> BuildSystem:
    try:
        system = convert(file.data.get("build-system", {}), BuildSystem)
    except ValidationError as error:
        raise file.error(("build-system",), f"the table is wrong: {error}", "correct it, as pip needs too") from None
    for line in system.requires:
        if not valid_requirements([line]):
            raise file.error(("build-system", "requires"), f"'{line}' is not a requirement", "correct it")
    return system


def _first_valid(values: Iterable[object], check: Any) -> str:
    for value in values:
        with contextlib.suppress(ValueError):
            if isinstance(value, str) and check(value):
                return value
    return UNKNOWN


def _setup_arguments(folder: Path) -> dict[str, Any]:
    """The arguments of setup() that are literals, or names that are assigned one literal."""
    nodes = list(ast.walk(parse_python(folder / "setup.py")))
    stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    constants = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and stored.count(target.id) == 1
    }
    arguments = {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "id", getattr(call.func, "attr", "")) == "setup":
            for keyword in call.keywords:
                with contextlib.suppress(ValueError, TypeError):
                    value = constants.get(getattr(keyword.value, "id", ""), keyword.value)
                    arguments[keyword.arg or ""] = ast.literal_eval(value)
    return arguments


def _setup_cfg(folder: Path) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, KeyError, ValueError):
        parser.read(folder / "setup.cfg", encoding="utf-8")
        return dict(parser["metadata"])
    return {}


def _pkg_info(folder: Path) -> dict[str, Any]:
    """A source distribution has one."""
    with contextlib.suppress(OSError), (folder / "PKG-INFO").open(errors="replace") as file:
        head = re.split(r"\n\n", file.read(1 << 16), maxsplit=1)[0]
        return {key.lower(): value for key, value in HeaderParser().parsestr(head).items()}
    return {}
