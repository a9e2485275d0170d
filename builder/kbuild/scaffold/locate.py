"""Finds the project that a folder holds, which may lie further down, and the folder that holds its sources."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kbuild.errors import UsageError
from kbuild.model.build_toml import BUILD_TOML
from kbuild.model.findings import some
from kbuild.recipe.declared import BUILD_FILES
from kbuild.recipe.git import top_of
from kbuild.scaffold.torch_use import own_files

_DEPTH = 4
_OTHER_BUILD_FILES = ("CMakeLists.txt", "meson.build", "Makefile", "setup.cfg", BUILD_TOML, "Cargo.toml")
_REACHES_UP = re.compile(rb"""\.\./|["']\.\.["']|dirname\(\s*(os\.path\.)?dirname|\.parent\.parent|\.parents\[[1-9]""")


def find_project(folder: Path) -> Path | None:
    """Return the folder of the one setup.py, pyproject.toml or build.toml at or below this folder, if there is any."""
    if _builds_a_package(folder) or is_hub_kernel(folder):
        return folder
    found = sorted({path.parent for path in _files(folder) if path.name in BUILD_FILES})
    outermost = [path for path in found if _builds_a_package(path)]
    outermost = outermost or [path.parent for path in _files(folder) if path.name == BUILD_TOML]
    outermost = [path for path in outermost if not set(path.parents) & set(outermost)]
    if len(outermost) > 1:
        names = some([os.path.relpath(path, folder) for path in outermost])
        raise UsageError(f"{folder} holds several projects: {names}", fix="run `kbuild init DIR` for one of them")
    return outermost[0] if outermost else (folder if folder in found else None)


def is_hub_kernel(folder: Path) -> bool:
    """Hugging Face's builder writes a setup.py beside build.toml, so build.toml wins if it has kernels to compile."""
    path = folder / BUILD_TOML
    return path.is_file() and (not _builds_a_package(folder) or b"[kernel." in path.read_bytes())


def refuse_occupied(folder: Path) -> None:
    for path in _files(folder):
        if path.name in (*BUILD_FILES, *_OTHER_BUILD_FILES) or path.suffix == ".cu":
            raise UsageError(
                f"{folder} already holds a project: it has {path.relative_to(folder)}",
                fix="name a new or empty folder. To adopt this project, give it a pyproject.toml. Nothing was written",
            )


def root_of(project: Path, start: Path) -> Path:
    """A project whose build reads above its own folder gets the top of its repository as the root of its sources."""
    files = [project / name for name in (*BUILD_FILES, "CMakeLists.txt") if (project / name).is_file()]
    if any(_REACHES_UP.search(file.read_bytes()) for file in files):
        return start if start != project else top_of(project) or project
    return project


def _builds_a_package(folder: Path) -> bool:
    """A pyproject.toml at the top of a repository may hold only the settings of linters."""
    path = folder / "pyproject.toml"
    tables = path.is_file() and re.search(
        rb"\[\s*(build-system|project|tool\.(kbuild|scikit-build))\b", path.read_bytes()
    )
    return (folder / "setup.py").is_file() or bool(tables)


def _files(folder: Path) -> Iterator[Path]:
    return own_files(folder, _DEPTH)
