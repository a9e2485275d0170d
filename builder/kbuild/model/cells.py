"""A cell is one point of a recipe's matrix, and gives one wheel. This module says how a cell's wheel is named."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import Struct, structs
from packaging.version import Version

from kbuild.errors import UsageError, suggestion
from kbuild.model import gpus
from kbuild.model.arch import JIT, parse_gpu, plain_spelling, sass_runs_on
from kbuild.model.recipe import Family, Recipe
from kbuild.model.versions import cuda_label, numbers

MANYLINUX = "manylinux_2_28"
UNKNOWN = "*"  # This stands for a name, version or tag that only the project's own build can tell.

Profile = Literal["release", "lineinfo", "debug"]
PROFILES: tuple[Profile, ...] = get_args(Profile)


class Cell(Struct, frozen=True, kw_only=True):
    sm: str  # The name of one family, or "all". A JIT cell has no families and no architectures.
    families: tuple[str, ...]
    archs: tuple[str, ...]
    ptx: tuple[str, ...]
    cuda: str
    torch: str | None  # None for a project without torch.
    torch_target: str | None  # The oldest torch that the wheel loads on, if it uses torch's stable ABI.
    python: str | None  # None if the wheel does not depend on the version of Python.
    cpu: str
    profile: Profile = "release"

    @property
    def labels(self) -> dict[str, str]:
        """The parts of the wheel's local version. A project without torch has no "torch" label."""
        labels = {"cuda": cuda_label(self.cuda)}
        if self.torch_target:
            labels["torch"] = f"torch{self.torch_target}stable"
        elif self.torch:
            labels["torch"] = f"torch{self.torch}"
        # This label comes before the SM's, so that an installer which knows no profiles sorts it below the release.
        if self.profile != "release":
            labels["profile"] = self.profile
        if self.families:
            labels["sm"] = ".".join(f"sm{family}" for family in self.families)
        return labels

    @property
    def local_version(self) -> str:
        return ".".join(self.labels.values())

    @property
    def variant(self) -> str:
        """The name of the group of wheels among which pip can choose by itself."""
        labels = self.labels
        runtime = "-".join(labels[name] for name in ("torch", "cuda", "profile") if name in labels)
        return f"{runtime}/linux-{self.cpu}/{labels.get('sm', JIT)}"

    @property
    def python_tag(self) -> str:
        return "cp" + self.python.replace(".", "") if self.python else "py3"

    @property
    def id(self) -> str:
        return f"{self.local_version}-{self.python_tag}-{self.cpu}"

    def version(self, base: str) -> str:
        """The project's version with this cell's labels added."""
        # A project's own label for CUDA, torch or the GPU would repeat ours, or contradict it.
        if re.search(r"\+(.*[^a-z])?(cu|cuda|torch|pt|sm)\d", base.lower()):
            base = base.partition("+")[0]
        separator = "." if "+" in base else "+"
        labelled = base + separator + self.local_version
        return labelled if base == UNKNOWN else str(Version(labelled))

    def tag(self, *, manylinux: bool, interpreter: str | None = None) -> str:
        """`interpreter` replaces the cell's own Python and ABI tags, as `cp39-abi3` does for an abi3 module."""
        abi = self.python_tag if self.python else "none"
        platform = MANYLINUX if manylinux else "linux"
        return f"{interpreter or f'{self.python_tag}-{abi}'}-{platform}_{self.cpu}"

    def wheel_name(self, project: str, base: str, *, manylinux: bool, interpreter: str | None = None) -> str:
        tag = self.tag(manylinux=manylinux, interpreter=interpreter)
        return f"{import_name(project)}-{self.version(base)}-{tag}.whl"


class Selection(Struct, frozen=True, kw_only=True):
    """The part of the matrix that the user asked for. An empty axis selects all of its values."""

    sm: Sequence[str] = ()
    cuda: Sequence[str] = ()
    torch: Sequence[str] = ()
    python: Sequence[str] = ()
    cpu: Sequence[str] = ()
    ids: Sequence[str] = ()  # Globs of cell ids.
    profile: Profile = "release"


def profile_named(name: str) -> Profile:
    for profile in PROFILES:
        if name == profile:
            return profile
    raise UsageError(f"there is no profile '{name}'", where="--profile", fix=suggestion(name, PROFILES))


def profile_of_variant(variant: str) -> Profile:
    ending = variant.partition("/")[0].rpartition("-")[2]
    return profile_named(ending) if ending in PROFILES else "release"


def import_name(project: str) -> str:
    return re.sub(r"[-_.]+", "_", project).lower()


def known_families(recipe: Recipe) -> dict[str, Family]:
    """The recipe's own families come first, so that they win when two families fit one GPU."""
    built_in = {name: Family(archs=archs) for name, archs in gpus.FAMILIES.items() if name not in recipe.families}
    return recipe.families | built_in


def matrix_families(recipe: Recipe) -> tuple[str, ...]:
    """The families that a resolved matrix builds for. "all" by itself stands for every family that is known."""
    named = tuple(name for name in recipe.matrix.sm if name != "all")
    return named or tuple(sorted(known_families(recipe), key=lambda name: (numbers(name), name)))


def with_family_settings(recipe: Recipe, cell: Cell) -> Recipe:
    """Add the variables and the defines of a cell's families to the recipe's `[build]` table."""
    tables = {}
    for key in ("env", "defines"):
        merged: dict[str, str] = {}
        for family in cell.families:
            for name, value in getattr(known_families(recipe)[family], key).items():
                if merged.setdefault(name, value) != value:
                    raise UsageError(
                        f"the families {', '.join(cell.families)} set {name} differently, so they cannot share a wheel",
                        fix=f"build them one by one, or set {name} only in [build.{key}]",
                    )
        tables[key] = getattr(recipe.build, key) | merged
    return structs.replace(recipe, build=structs.replace(recipe.build, **tables))


def family_for(text: str, families: dict[str, Family]) -> str | None:
    """The family that a spelling such as '90', 'sm_89', '9.0' or 'H100' stands for."""
    spelling = plain_spelling(text)
    for name in (spelling, spelling.removeprefix("sm")):
        if name in families:
            return name
    gpu = parse_gpu(text)
    for name, family in families.items():
        if isinstance(gpu, tuple) and any(sass_runs_on(arch, gpu) for arch in family.archs):
            return name
    return None
