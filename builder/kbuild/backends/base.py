"""The interface of a backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from packaging.requirements import Requirement

from kbuild.model.recipe import Recipe
from kbuild.model.wheel_facts import WheelFacts
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import Declared
from kbuild.workspace.job import Job
from kbuild.workspace.supervise import Compiled
from kbuild.workspace.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Built:
    """The contents of a wheel, before kbuild labels and packs them."""

    job: Job  # It has the name, the version and the tags that the build gave.
    files: dict[str, Path]  # The files by their names in the wheel. The binaries are already stripped.
    dist_info: dict[str, bytes]  # METADATA and the other files of that folder, as the project wrote them.
    guarded_packages: tuple[str, ...]  # The folders that get the import guard.
    first_imports: dict[str, str] = field(default_factory=dict)  # A module that each of these packages imports first.
    imports: tuple[str, ...]  # The modules that a test of the wheel must be able to import.
    source_archs: dict[str, tuple[str, ...]]  # The sources that were compiled for only some architectures.
    tool_versions: dict[str, str]
    symbols: dict[str, Path]
    compiled: Compiled
    unresolved_symbols: bool  # Whether the linker may have left symbols for the loader to find.


class Backend(ABC):
    project_files: ClassVar[tuple[str, ...]]  # A project's folder holds at least one of these.
    own_keys: ClassVar[tuple[tuple[str, str], ...]]  # The recipe's keys that only this backend reads.
    writes_to_sources: ClassVar[bool] = False  # If so, it gets a writable copy of them.
    chooses_tags: ClassVar[bool] = False  # If so, the wheel's Python tag is not known before the build.
    allows_jit: ClassVar[bool] = False  # Whether it can build a project that compiles its kernels at run time.

    def resolve(self, file: RecipeFile, recipe: Recipe, folder: Path) -> Recipe:
        """Check this backend's own keys, and fill in their defaults."""
        return recipe

    @abstractmethod
    def describe(self, folder: Path, recipe: Recipe) -> Declared:
        """Read what the project says about itself, without running any of its code."""

    @abstractmethod
    def python_requires(self, recipe: Recipe) -> tuple[str, ...]:
        """The Python packages that the backend itself needs in the sandbox. If there are any, the build runs Python."""

    @abstractmethod
    def check(self, job: Job) -> None:
        """Refuse a job that cannot work, before anything is downloaded."""

    def prepare(self, workspace: Workspace) -> Workspace:
        """Set the sandbox up for a build. `kbuild shell` calls this, and `build` must call it for itself."""
        return workspace

    def added_requirements(self, workspace: Workspace) -> list[Requirement]:
        """Ask the project's own build which packages it needs beyond those that it lists."""
        return []

    @abstractmethod
    def configure_only(self, workspace: Workspace) -> None:
        """Run the build until it would compile, so that it declares its sources. Raises an error if it fails first."""

    @abstractmethod
    def build(self, workspace: Workspace) -> Built: ...

    def review(self, workspace: Workspace, wheel: WheelFacts) -> None:  # noqa: B027
        """Look at the packed wheel before the gate does, for faults that this backend can explain better."""


def tool_versions(workspace: Workspace, table: str) -> dict[str, str]:
    return {tool: " ".join(words).strip() for tool, words in workspace.read_table(table).items()}
