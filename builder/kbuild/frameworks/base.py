"""The interface of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from packaging.requirements import Requirement

from kbuild.checks.verdict import Criteria
from kbuild.host.python import Interpreter
from kbuild.inputs.base import MountedInput
from kbuild.model.cells import Cell
from kbuild.model.lock import CellLock
from kbuild.model.manifest import Manifest
from kbuild.model.recipe import Recipe
from kbuild.model.sandbox import Mount
from kbuild.model.stamp import Stamp
from kbuild.model.wheel_facts import WheelFacts
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import Project


@dataclass(frozen=True, kw_only=True)
class SlowHeaders:
    """Headers that can take most of a file's time to compile."""

    name: str
    folder: str  # A part of the path of each of them.
    fix: str


class Sdk:
    """A framework's installed files, and what they add to one cell's build. This base class adds nothing."""

    guard_file: ClassVar[str | None] = None  # A shipped file whose checks join the import guard.
    slow_headers: ClassVar[SlowHeaders | None] = None
    identity = ""  # This changes whenever the files do.

    def cmake_variables(self) -> dict[str, str]:
        """The variables with which kbuild's CMake module links an extension to the framework."""
        return {}

    def cmake_prefixes(self) -> list[str]:
        """The folders in which a project's own `find_package` finds the framework."""
        return []

    def build_env(self) -> dict[str, str]:
        """The variables that a project's own build expects."""
        return {}

    def compiler_settings(self) -> dict[str, object]:
        """What the compiler wrappers of a project's own build must know of the framework."""
        return {}

    def guard_settings(self) -> dict[str, object]:
        return {}

    def explain(self, output: str, log: str = "") -> str | None:
        """A fix for a build that failed with this output, if the framework is the cause. `log` has its commands."""
        return None

    def gate_criteria(self, *, unresolved_symbols: bool) -> Criteria:
        """What the gate checks the wheel against. With `unresolved_symbols`, some may be left to the loader."""
        return Criteria(strict=True)

    def add_to_stamp(self, stamp: Stamp) -> Stamp:
        return stamp

    def add_to_manifest(self, manifest: Manifest) -> Manifest:
        return manifest


class Framework(ABC):
    supplies_cuda: ClassVar[bool]  # Whether it loads the CUDA libraries. If not, the wheel must require and find them.

    @abstractmethod
    def check_recipe(self, file: RecipeFile, recipe: Recipe) -> None:
        """Refuse keys that this framework cannot be built with."""

    @abstractmethod
    def build_requires(self, wanted: Sequence[Requirement], folder: Path) -> list[Requirement]:
        """The build's requirements that are left to lock once the framework has supplied its own."""

    @abstractmethod
    def inputs(self, project: Project, cell: Cell) -> list[MountedInput[Any]]:
        """What the framework needs in the lock and in the sandbox."""

    @abstractmethod
    def host_axes(self, recipe: Recipe, python: Interpreter, cuda: str) -> dict[str, tuple[str, ...]]:
        """The framework's axes of the matrix, as the host runner finds them in this interpreter."""

    @abstractmethod
    def locked_sdk(self, cell: Cell, lock: CellLock, mounts: Sequence[Mount]) -> Sdk:
        """The framework's files among the mounts of the cell's inputs."""

    @abstractmethod
    def host_sdk(self, cell: Cell, python: Interpreter) -> Sdk:
        """The framework's files in the interpreter that the host runner builds with."""

    @abstractmethod
    def requirements(self, project: Project, cell: Cell) -> list[Requirement]:
        """The wheel's requirements, with the framework's own. It refuses a project that conflicts with the cell."""

    @abstractmethod
    def keeps_abi3(self, cell: Cell) -> bool:
        """Whether an abi3 module keeps its tag, or is tied to the cell's Python by the framework."""

    def advice(self, project: Project, wheel: WheelFacts) -> str | None:
        """A warning about a wheel that is valid, but probably not what its author wanted."""
        return None
