"""Projects with no framework. Their wheels get the CUDA libraries that they link from NVIDIA's own packages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import structs
from packaging.requirements import Requirement

from kbuild.errors import UsageError
from kbuild.frameworks.base import Framework, Sdk
from kbuild.host.python import Interpreter
from kbuild.inputs.base import MountedInput
from kbuild.model.cells import Cell
from kbuild.model.lock import CellLock
from kbuild.model.manifest import Manifest
from kbuild.model.recipe import Matrix, Recipe
from kbuild.model.sandbox import Mount
from kbuild.model.stamp import Stamp
from kbuild.model.torch import is_torch
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import Project

_OLDEST_READER = "0.2.0"  # kbuild 0.1 takes a manifest or a stamp that names no torch for a damaged one.
_NAME_A_TORCH = f'name a version of torch in the recipe, as in matrix.torch = "{Matrix().torch[0]}"'
_SIGNS_OF_TORCH = ("No module named 'torch'", "fatal error: torch/", "fatal error: ATen/", 'provided by "Torch"')


class _NoSdk(Sdk):
    def explain(self, output: str, log: str = "") -> str | None:
        if any(sign in output for sign in _SIGNS_OF_TORCH):
            return f"the project uses torch, so {_NAME_A_TORCH}"
        return None

    def add_to_stamp(self, stamp: Stamp) -> Stamp:
        return structs.replace(stamp, min_kbuild_version=_OLDEST_READER)

    def add_to_manifest(self, manifest: Manifest) -> Manifest:
        return structs.replace(manifest, min_kbuild_version=_OLDEST_READER)


class NoFramework(Framework):
    supplies_cuda = False

    def check_recipe(self, file: RecipeFile, recipe: Recipe) -> None:
        if recipe.tilelang.specialisations:
            raise file.error(("matrix", "torch"), "TileLang itself needs torch", _NAME_A_TORCH)
        if recipe.tilelang.kernels:
            raise file.error(("matrix", "torch"), "TileLang kernels are built as torch operators", _NAME_A_TORCH)

    def build_requires(self, wanted: Sequence[Requirement], folder: Path) -> list[Requirement]:
        for requirement in wanted:
            if is_torch(requirement) and (requirement.marker is None or requirement.marker.evaluate({"extra": ""})):
                message = f"the build requires {requirement}, but matrix.torch is empty"
                raise UsageError(message, where=folder, fix=_NAME_A_TORCH)
        return list(wanted)

    def inputs(self, project: Project, cell: Cell) -> list[MountedInput[Any]]:
        return []

    def host_axes(self, recipe: Recipe, python: Interpreter, cuda: str) -> dict[str, tuple[str, ...]]:
        return {}

    def locked_sdk(self, cell: Cell, lock: CellLock, mounts: Sequence[Mount]) -> Sdk:
        return _NoSdk()

    def host_sdk(self, cell: Cell, python: Interpreter) -> Sdk:
        return _NoSdk()

    def requirements(self, project: Project, cell: Cell) -> list[Requirement]:
        return list(project.declared.dependencies)

    def keeps_abi3(self, cell: Cell) -> bool:
        return True
