"""Writes the files of `kbuild init`."""

import contextlib
import keyword
import os
import re
import sys
from pathlib import Path

from msgspec import Struct

from kbuild.backends.kernels.backend import declared_by
from kbuild.errors import UsageError, suggestion
from kbuild.model.cells import UNKNOWN, Selection, import_name
from kbuild.planning.load import load_project
from kbuild.planning.locking import without_unused
from kbuild.planning.matrix import plan_cells
from kbuild.recipe.build_toml import read_build_toml
from kbuild.recipe.declared import read_declared
from kbuild.recipe.find import LOCK_FILE, RECIPE_FILE, NoRecipeError, find_recipe
from kbuild.recipe.lockfile import read_lock, write_lock
from kbuild.scaffold.adopt import RecipeDraft, kind_of
from kbuild.scaffold.adopt_kernels import KernelsDraft
from kbuild.scaffold.locate import is_hub_kernel, refuse_occupied
from kbuild.shipped import DEFAULT_LOCK, TEMPLATES
from kbuild.system.files import write_atomic

# Each template is made of these folders of `templates`. A later folder's file replaces an earlier one's.
_LAYERS = {
    "cuda": ("common", "scale_add", "cuda"),
    "ffi": ("common", "scale_add", "ffi"),
    "tilelang": ("common", "tilelang"),
}
# A package with one of these names would hide a module that it needs, or clash with torch's own operators.
_TAKEN = {"torch", "aten", "prim", "prims", "c10", "triton", "tvm_ffi", "jax", "cupy", "numpy", "cuda", "nvidia"}
_TAKEN |= {"kbuild", "pytest", "tests", *sys.stdlib_module_names}


class InitReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    folder: str
    name: str
    package: str
    files: tuple[str, ...]
    kind: str | None = None  # The build system of an existing project.
    assumed: tuple[str, ...] = ()
    pipeline: tuple[str, ...] = ()  # These of the files are for CI.
    to_do: tuple[str, ...] = ()  # The pipeline needs these things done.


def existing_project(folder: Path) -> InitReport | None:
    """Describe the project in this folder, if it has a recipe already."""
    try:
        name = load_project(folder).name if folder.is_dir() else None
    except NoRecipeError:
        return None
    name = folder.name if name == UNKNOWN else name
    return InitReport(folder=str(folder), name=name, package=import_name(name), files=()) if name else None


def new_project(folder: Path, template: str, name: str | None) -> InitReport:
    if template not in _LAYERS:
        raise UsageError(f"there is no template '{template}'", fix=suggestion(template, _LAYERS))
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file", fix="name a new or empty folder")
    package = _package_named_after(folder.name) if name is None else _checked_package(name)
    files = _template_files(template, package)
    if (folder / ".gitignore").exists():
        del files[".gitignore"]
    for file in (*files, LOCK_FILE, "setup.py"):
        if os.path.lexists(folder / file):
            raise UsageError(f"{folder} already has {file}", fix="name a new or empty folder. Nothing was written")
    refuse_occupied(folder)
    for file, text in files.items():
        write_atomic(folder / file, text.encode())
    _start_lock(folder)
    return InitReport(folder=str(folder), name=package.replace("_", "-"), package=package, files=(*files, LOCK_FILE))


def adopt_project(folder: Path, project: Path, torch: str | None) -> InitReport:
    """Write the recipe into `folder`, for a project that is there or further down."""
    with contextlib.suppress(NoRecipeError):
        recipe = find_recipe(folder).file.path.name
        raise UsageError(
            f"{folder} already has a recipe, {recipe}", fix="edit it, or remove it first. Nothing was written"
        )
    draft: RecipeDraft
    if is_hub_kernel(project):
        read = read_build_toml(project)
        declared = declared_by(read)
        draft = KernelsDraft(folder, read, torch)
        kind = "Hugging Face's build.toml"
    else:
        declared = read_declared(project)
        draft = RecipeDraft(folder, project, declared, torch)
        kind = kind_of(declared)
    write_atomic(folder / RECIPE_FILE, draft.text.encode())
    files = [RECIPE_FILE]
    if not os.path.lexists(folder / LOCK_FILE):
        _start_lock(folder)
        files.append(LOCK_FILE)
    name = folder.name if declared.name == UNKNOWN else declared.name
    return InitReport(
        folder=str(folder),
        name=name,
        package=import_name(name),
        files=tuple(files),
        kind=kind,
        assumed=tuple(draft.assumed),
    )


def _template_files(template: str, package: str) -> dict[str, str]:
    files = {}
    for layer in _LAYERS[template]:
        for path in sorted((TEMPLATES / layer).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                name = path.relative_to(TEMPLATES / layer).as_posix().removesuffix(".in")
                name = name.replace("python/package/", f"python/{package}/").replace("gitignore", ".gitignore")
                files[name] = (
                    path.read_text().replace("@PACKAGE@", package).replace("@NAME@", package.replace("_", "-"))
                )
    return files


def _start_lock(folder: Path) -> None:
    """Copy the entries of kbuild's own lock that fit, so that new projects share their downloads."""
    project = load_project(folder)
    cells = plan_cells(project.recipe, Selection())
    write_lock(project.lock_path, without_unused(read_lock(DEFAULT_LOCK), project, cells, keep_other_cpus=False))


def _as_identifier(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")


def _is_usable(package: str) -> bool:
    return package[:1].isalpha() and not keyword.iskeyword(package) and package not in _TAKEN


def _package_named_after(folder_name: str) -> str:
    package = _as_identifier(folder_name) or "my_kernels"
    return package if _is_usable(package) else f"kernels_{package}"


def _checked_package(name: str) -> str:
    if not _is_usable(_as_identifier(name)) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise UsageError(
            f"'{name}' cannot name a Python package",
            where="--name",
            fix="start with a letter, go on with letters, digits and hyphens, and avoid other packages' names",
        )
    return _as_identifier(name)
