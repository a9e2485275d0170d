"""Follows the requirements of installed packages, as `pip check` does, and links packages into other environments."""

import copy
import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


@dataclass(frozen=True)
class Unmet:
    requirer: str
    requirement: Requirement
    found: str | None  # This version is installed instead.

    @property
    def plain(self) -> str:
        """The requirement without its marker, to pass to an installer."""
        wanted = copy.copy(self.requirement)
        wanted.marker = None
        return str(wanted)

    def __str__(self) -> str:
        state = f"{self.found} is installed" if self.found else "it is not installed"
        return f"{self.requirer} requires {self.requirement.name}{self.requirement.specifier}, and {state}"


@dataclass
class Closure:
    """The packages that some requirements need, directly or not. Each comes from the first folder that has it."""

    folders: Sequence[str]
    markers: dict[str, str]
    found: dict[str, metadata.Distribution] = field(default_factory=dict)
    unmet: list[Unmet] = field(default_factory=list)
    _followed: set[tuple[str, str]] = field(default_factory=set)

    def add(self, requirer: str, lines: Iterable[str], extra: str = "") -> "Closure":
        for line in lines:
            # Most lines of a large package belong to extras, and parsing is what takes the time.
            if not extra and "extra ==" in line and " or " not in line:
                continue
            try:
                requirement = Requirement(line)
            except ValueError:  # Old packages have such lines, and installers skip them too.
                continue
            if requirement.marker is None or requirement.marker.evaluate(self.markers | {"extra": extra}):
                self._follow(requirer, requirement)
        return self

    def _follow(self, requirer: str, requirement: Requirement) -> None:
        name = canonicalize_name(requirement.name)
        package = self.found.get(name) or next(iter(metadata.distributions(name=name, path=list(self.folders))), None)
        if package is None or not requirement.specifier.contains(package.version, prereleases=True):
            problem = Unmet(requirer, requirement, package.version if package else None)
            if problem not in self.unmet:
                self.unmet.append(problem)
        if package is not None:
            self.found[name] = package
            for extra in ("", *requirement.extras):
                if (name, extra) not in self._followed:
                    self._followed.add((name, extra))
                    self.add(name, package.requires or (), extra)


def top_level_paths(package: metadata.Distribution) -> list[Path]:
    """List the files and folders that a package put at the top of its site folder."""
    base = Path(str(package.locate_file("")))
    if record := package.read_text("RECORD"):
        names = {row[0].partition("/")[0] for row in csv.reader(io.StringIO(record)) if row}
    else:  # A package from conda or from a Linux distribution may have only an egg-info.
        name = canonicalize_name(package.name).replace("-", "_")
        modules = (package.read_text("top_level.txt") or name).split()
        names = {path.name for module in modules for pattern in (module, f"{module}.*") for path in base.glob(pattern)}
        names.update(path.name for path in base.glob("*-info") if path.name.lower().startswith(f"{name}-"))
    return [base / name for name in sorted(names - {"", "..", "__pycache__", "bin"}) if (base / name).exists()]


def link_tree(source: Path, target: Path) -> None:
    """Link `source` at `target`. A folder that is already there, such as a namespace package, is merged."""
    if target.is_symlink() and target.resolve() == source.resolve():
        return
    # Installers skip a dist-info folder that is a link, so its files are linked one by one.
    if not target.exists() and source.suffix != ".dist-info":
        target.symlink_to(source)
    elif source.is_dir() and (target.is_dir() or not target.exists()):
        if target.is_symlink():
            earlier = target.resolve()
            target.unlink()
            target.mkdir()
            link_tree(earlier, target)
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            link_tree(child, target / child.name)


def unmet_requirements(name: str, folders: Sequence[str], markers: dict[str, str]) -> list[Unmet]:
    """List the requirements of one installed package that these folders do not meet."""
    unmet = Closure(folders, markers).add(requirer="kbuild", lines=[name]).unmet
    return [found for found in unmet if found.requirer == canonicalize_name(name)]
