"""Writes the recipe for a project that Hugging Face's build.toml describes."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from kbuild.backends.kernels.backend import declared_by
from kbuild.backends.kernels.capabilities import fitting_archs
from kbuild.backends.kernels.metadata import torch_requirement
from kbuild.errors import UsageError
from kbuild.model.build_toml import CUTLASS_TAGS, Bounds, BuildToml
from kbuild.model.cells import Selection
from kbuild.model.gpus import FAMILIES
from kbuild.model.recipe import Matrix, Recipe
from kbuild.model.versions import numbers, padded
from kbuild.planning.matrix import plan_cells
from kbuild.recipe.build_toml import BuildFile
from kbuild.scaffold.adopt import RecipeDraft
from kbuild.scaffold.versions import Versions, as_given, newest_allowed

_FIRST_TORCH_WITH_CXX20 = "2.14"
_INCLUDES_CURAND = re.compile(rb'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]curand')
_IMPORTS_KERNELS = re.compile(rb"(?m)^[ \t]*(import|from) kernels\b")


class KernelsDraft(RecipeDraft):
    """The recipe repeats nothing that a build reads from build.toml, so it stays true when that file changes."""

    def __init__(self, recipe_folder: Path, read: BuildFile, torch: str | None) -> None:
        self._read = read
        super().__init__(recipe_folder, read.file.path.parent, declared_by(read), torch)

    def _matrix(self) -> str:
        build = self._read.build
        python = self._python()
        versions = _versions(build, python, self._given_torch)
        families, changed = _families(build, versions)
        if not families:
            fix = "check each kernel's cuda-capabilities and cuda-minver"
            message = f"with CUDA {versions.cuda}, no kernel runs on a GPU of the families {', '.join(FAMILIES)}"
            raise UsageError(message, where=self._read.file.path, fix=fix)
        listed = ", ".join(families)
        self.assumed.append(f"it is built with CUDA {versions.cuda} and Python {python} for {listed} ([matrix])")
        self.assumed.append(f"it is built against torch {versions.torch}, which {versions.reason} (matrix.torch)")
        text = f'[matrix]\nsm = [{listed}]\ncuda = "{versions.cuda}"\ntorch = "{versions.torch}"\npython = "{python}"\n'
        for name, archs in changed.items():
            self.assumed.append(f"its capabilities call for {', '.join(archs)} in the family {name} (families.{name})")
            text += f"\n[families.{name}]\narchs = {json.dumps(archs)}\n"
        return text

    def _build(self) -> str:
        build = self._read.build
        if self._read.other_backends:
            self.assumed.append(f"its code for {', '.join(self._read.other_backends)} is left out")
        if build.torch.stable_abi:
            self.assumed.append(f"one wheel serves torch {build.torch.stable_abi} and later, as its stable-abi says")
        else:
            self.assumed.append("it has no stable-abi for CUDA, so each wheel requires exactly its torch")
        for name in build.cutlasses:
            self.assumed.append(f"{name} is CUTLASS {CUTLASS_TAGS[name]}, which the lock will pin (sources.{name})")
        text = '[build]\nbackend = "kernels"\n'
        # Hugging Face's builder has cuRAND's headers, which kbuild's toolchain gets only on request.
        sources = [self._folder / name for kernel in build.kernel.values() for name in kernel.src]
        if _any_holds(sources, _INCLUDES_CURAND):
            self.assumed.append("it needs the headers of cuRAND (build.headers)")
            text += 'headers = ["libcurand-dev"]\n'
        return text

    def _variables(self) -> str:
        return ""  # A setup.py beside build.toml is not run.

    def _imported_by_tests(self, folder: Path) -> tuple[list[str], list[str]]:
        packages, unknown = super()._imported_by_tests(folder)
        # The tests often have a folder named kernels, which makes the library's name look like their own.
        if _any_holds(folder.rglob("*.py"), _IMPORTS_KERNELS):
            packages.append("kernels")
        return packages, [name for name in unknown if name != "kernels"]


def _any_holds(paths: Iterable[Path], pattern: re.Pattern[bytes]) -> bool:
    return any(pattern.search(path.read_bytes()) for path in paths if path.is_file())


def _versions(build: BuildToml, python: str, given: str | None) -> Versions:
    """Choose a torch and a CUDA within the bounds of build.toml."""
    torch = Bounds(
        minver=max(build.torch.minver or "0", build.torch.stable_abi or "0", key=numbers), maxver=build.torch.maxver
    )
    if given:
        versions = as_given(given, python)
        if not torch.admits(versions.torch):
            allowed = (torch if build.torch.stable_abi else build.torch).in_words
            raise UsageError(f"build.toml allows torch {allowed}", where="--torch", fix="give one of those")
    elif build.torch.stable_abi and torch.admits(Versions.torch):
        versions = Versions(reason="is kbuild's default")
    else:
        versions = _newest_that_fits(build, python)
    # If no torch was found that fits, the recipe must still be one that kbuild accepts.
    if not torch.admits(versions.torch):
        versions = replace(versions, torch=_within(torch, versions.torch, 3), reason="is the nearest that it allows")
    return replace(versions, cuda=_within(build.general.cuda, versions.cuda, 2))


def _newest_that_fits(build: BuildToml, python: str) -> Versions:
    requirements = [torch_requirement(build)]
    flags = list(build.torch.cxx_flags)
    for kernel in build.kernel.values():
        flags += [*kernel.cuda_flags, *kernel.cxx_flags]
    if any(flag.endswith("++17") for flag in flags):
        requirements.append(Requirement(f"torch<{_FIRST_TORCH_WITH_CXX20}"))
    versions = newest_allowed(requirements, python)
    while not Bounds(maxver=build.general.cuda.maxver).admits(versions.cuda):
        minor = ".".join(map(str, padded(versions.torch, 2)))
        older = newest_allowed([*requirements, Requirement(f"torch<{minor}")], python)
        if numbers(older.torch) >= numbers(versions.torch):  # There is none, or the index cannot be reached.
            break
        versions = replace(older, reason=f"is the newest for CUDA {build.general.cuda.in_words}")
    return versions


def _within(bounds: Bounds, version: str, length: int) -> str:
    if bounds.admits(version):
        return version
    bound = bounds.maxver if Bounds(minver=bounds.minver).admits(version) else bounds.minver
    return ".".join(map(str, padded(bound or version, length)))


def _families(build: BuildToml, versions: Versions) -> tuple[list[str], dict[str, tuple[str, ...]]]:
    """Return the families that the kernels run on, and the architectures of those that must differ from the usual."""
    recipe = Recipe(matrix=Matrix(sm=tuple(versions.families), cuda=(versions.cuda,), cpu=("x86_64",)))
    families = []
    changed = {}
    for cell in plan_cells(recipe, Selection()) if versions.families else ():
        if fitting := fitting_archs(build, cell.archs, cell.cuda):
            families.append(cell.sm)
            if fitting != cell.archs:
                changed[cell.sm] = fitting
    return families, changed
