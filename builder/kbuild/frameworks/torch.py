"""Extensions of torch, on its stable ABI or on its C++ API. torch brings the CUDA libraries that they link."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import structs
from packaging.requirements import Requirement
from packaging.version import Version

from kbuild.binary.library import read_library_file
from kbuild.checks.verdict import Criteria
from kbuild.errors import UsageError
from kbuild.frameworks.base import Framework, Sdk, SlowHeaders
from kbuild.host.python import Interpreter
from kbuild.host.torch_symbols import read_cuda_exports, read_torch_symbols
from kbuild.inputs.base import MountedInput
from kbuild.inputs.torch import TorchCudaLibraries, TorchInput, oldest_torch
from kbuild.model.arch import dotted
from kbuild.model.cells import Cell
from kbuild.model.lock import CellLock
from kbuild.model.manifest import Manifest, TorchFacts
from kbuild.model.recipe import Recipe
from kbuild.model.sandbox import CUDA_LIBRARIES, FRAMEWORK_SITE, TORCH, Mount
from kbuild.model.stamp import Stamp
from kbuild.model.symbols import TORCH_LIBRARY, TORCH_SYMBOL, uses_cxx11_abi
from kbuild.model.torch import CudaSymbols, cxx_standard, is_torch, target_macro, torch_build
from kbuild.model.versions import PYTHONS, major, numbers
from kbuild.model.wheel_facts import WheelFacts
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import Project

_SIGNS_OF_THE_CPP_API = (
    "undefined reference to `c10::",
    "undefined reference to `at::",
    "TORCH_TARGET_VERSION is defined",
)


def specifier_of(cell: Cell) -> str:
    """The versions of torch that the cell's wheel loads on."""
    assert cell.torch
    if cell.torch_target is None:
        return f"=={cell.torch}"
    # A pre-release of the target sorts before it, and the wheel must accept the torch that it was built with.
    return f">={min(cell.torch_target, cell.torch, key=Version)}"


class TorchSdk(Sdk):
    guard_file = "torch_guard.py"
    slow_headers = SlowHeaders(
        name="torch's headers",
        folder="/torch/include/",
        fix="Move the code that uses tensors into a .cpp file, and give the kernel's launcher pointers and a stream",
    )

    def __init__(self, cell: Cell, folder: Path, path_in_build: str, cuda: CudaSymbols | None = None) -> None:
        """`cuda` has the libraries of the oldest torch that the wheel allows, if they are older than the build's."""
        self._cuda = cuda
        self._cell = cell
        self._folder = folder
        self._path_in_build = path_in_build
        self._build = torch_build((folder / "version.py").read_text())
        self._cxx11_abi = any(map(uses_cxx11_abi, read_library_file(folder / "lib/libc10.so").exports))
        self._target = target_macro(cell.torch_target) if cell.torch_target else ""
        self._standard = cxx_standard((folder / "share/cmake/Torch/TorchConfig.cmake").read_text())
        self.identity = f"{path_in_build} {self._build.version}"

    def cmake_variables(self) -> dict[str, str]:
        return {
            "KBUILD_TORCH": self._path_in_build,
            "KBUILD_TORCH_VERSION": self._build.release,
            "KBUILD_TORCH_TARGET": self._target,
            "KBUILD_CXX_STANDARD": self._standard,
            "KBUILD_CXX11_ABI": str(int(self._cxx11_abi)),
        }

    def cmake_prefixes(self) -> list[str]:
        return [f"{self._path_in_build}/share/cmake"]

    def build_env(self) -> dict[str, str]:
        # torch's lists have no `f` suffix. Whatever a project makes of this, nvcc gets the cell's own architectures.
        archs = ";".join(dotted(arch.removesuffix("f")) for arch in self._cell.archs)
        return {"TORCH_CUDA_ARCH_LIST": archs} if archs else {}

    def compiler_settings(self) -> dict[str, object]:
        return {"torch_target": self._target}

    def guard_settings(self) -> dict[str, object]:
        return {
            "torch": self._cell.torch,
            "torch_target": self._cell.torch_target,
            "torch_requires": specifier_of(self._cell),
            "cxx11_abi": self._cxx11_abi,
        }

    def explain(self, output: str, log: str = "") -> str | None:
        if any(sign in output for sign in _SIGNS_OF_THE_CPP_API):
            return 'that is torch\'s C++ API: use torch/csrc/stable, or set build.abi = "classic"'
        asked = re.findall(r"-std=(?:c|gnu)\+\+([0-9]+)", log)
        if asked and int(asked[-1]) < int(self._standard) and f"{self._path_in_build}/include" in output:
            return (
                f"the headers of torch {self._build.release} need C++{self._standard}, and the project asks for"
                f" C++{asked[-1]}: change its -std flag, or use an older torch"
            )
        return None

    def gate_criteria(self, *, unresolved_symbols: bool) -> Criteria:
        torch = read_torch_symbols(self._folder) if unresolved_symbols else None
        return Criteria(torch=torch, cuda=self._cuda, strict=True)

    def add_to_stamp(self, stamp: Stamp) -> Stamp:
        cell = self._cell
        return structs.replace(stamp, torch=cell.torch, torch_target=cell.torch_target, cxx11_abi=self._cxx11_abi)

    def add_to_manifest(self, manifest: Manifest) -> Manifest:
        facts = TorchFacts(
            version=self._build.version,
            cuda=self._build.cuda or "",
            cxx11_abi=self._cxx11_abi,
            abi=manifest.recipe.build.abi,
            requires=str(Requirement(manifest.package.requires[0]).specifier),  # `Torch.requirements` puts it first.
        )
        return structs.replace(manifest, torch=facts)


class Torch(Framework):
    supplies_cuda = True

    def check_recipe(self, file: RecipeFile, recipe: Recipe) -> None:
        target = recipe.build.torch_target
        oldest = min(recipe.matrix.torch, key=numbers)
        if recipe.build.abi == "stable" and numbers(oldest) < numbers(target):
            raise file.error(
                ("matrix", "torch"),
                f"torch {oldest} is older than the stable ABI's target, {target}",
                'use a later torch, lower build.torch_target, or set build.abi = "classic"',
            )
        if recipe.tilelang.kernels and min(numbers(target), numbers(oldest)) < (2, 10):
            fix = "raise build.torch_target and matrix.torch"
            raise file.error(("tilelang",), "TileLang operators need torch 2.10", fix)

    def build_requires(self, wanted: Sequence[Requirement], folder: Path) -> list[Requirement]:
        """The build's requirements without torch, whose version comes from the matrix."""
        return [requirement for requirement in wanted if not is_torch(requirement)]

    def inputs(self, project: Project, cell: Cell) -> list[MountedInput[Any]]:
        kinds = [TorchInput]
        if numbers(cell.cuda)[1] > 0:  # No CUDA of the same major version is older than its first release.
            kinds.append(TorchCudaLibraries)
        return [kind(cell, project.sandbox_python(cell), importable=project.runs_python) for kind in kinds]

    def host_axes(self, recipe: Recipe, python: Interpreter, cuda: str) -> dict[str, tuple[str, ...]]:
        torch = python.torch
        if torch is None or torch.cuda is None or major(torch.cuda) != major(cuda):
            found = f"torch {torch.version}" if torch else "none"
            raise UsageError(
                f"the host runner needs a torch for CUDA {major(cuda)}, like this machine's nvcc,"
                f" and {python.executable} has {found}",
                fix="name an environment that has one with --python PATH",
            )
        if recipe.build.abi == "stable" and numbers(torch.release) < numbers(recipe.build.torch_target):
            raise UsageError(
                f"torch {torch.version} is older than the stable ABI's target, {recipe.build.torch_target}",
                fix="name an environment with a later torch with --python PATH",
            )
        return {"torch": (torch.release,)}

    def locked_sdk(self, cell: Cell, lock: CellLock, mounts: Sequence[Mount]) -> Sdk:
        assert lock.torch
        folders = {mount.guest: mount.host for mount in mounts}
        cuda = None
        if CUDA_LIBRARIES in folders and (exports := read_cuda_exports(folders[CUDA_LIBRARIES])):
            oldest = oldest_torch(lock.torch, cell)
            # A build that imports torch links against its other CUDA libraries too.
            own = read_cuda_exports(folders[FRAMEWORK_SITE]) if FRAMEWORK_SITE in folders else {}
            cuda = CudaSymbols(f"torch {oldest.version} (CUDA {oldest.built_for})", own | exports)
        if TORCH in folders:
            return TorchSdk(cell, folders[TORCH], TORCH, cuda)
        return TorchSdk(cell, folders[FRAMEWORK_SITE] / "torch", f"{FRAMEWORK_SITE}/torch", cuda)

    def host_sdk(self, cell: Cell, python: Interpreter) -> Sdk:
        assert python.torch_folder
        cuda = CudaSymbols("this machine's torch", read_cuda_exports(python.torch_folder.parent))
        return TorchSdk(cell, python.torch_folder, str(python.torch_folder), cuda)

    def requirements(self, project: Project, cell: Cell) -> list[Requirement]:
        """The project's requirements, with its own on torch narrowed to the versions that the binary loads on."""
        assert cell.torch
        torch = Requirement(f"torch{specifier_of(cell)}")
        others = []
        for requirement in project.declared.dependencies:
            applies = is_torch(requirement) and _applies(requirement, cell)
            if applies and (requirement.url or not requirement.specifier.contains(cell.torch, prereleases=True)):
                raise UsageError(
                    f"the project requires {requirement}, and the recipe builds against torch {cell.torch}",
                    where=project.folder,
                    fix="change matrix.torch, or leave torch out of the dependencies: kbuild adds the true requirement",
                )
            if applies and requirement.marker is None:
                torch.extras |= requirement.extras
                if cell.torch_target:
                    torch.specifier &= requirement.specifier
            else:
                others.append(requirement)
        return [torch, *others]

    def keeps_abi3(self, cell: Cell) -> bool:
        # On the classic ABI, a wheel is built and tested against the torch of one Python.
        return cell.python is None

    def advice(self, project: Project, wheel: WheelFacts) -> str | None:
        if any(map(is_torch, project.declared.dependencies)):
            return None
        for library in wheel.libraries:
            symbols = (symbol.name for symbol in library.imports)
            if any(map(TORCH_LIBRARY.match, library.needed)) or any(map(TORCH_SYMBOL.match, symbols)):
                return None
        return (
            "the wheel requires torch because the recipe names it, but neither its binaries nor the project's"
            " requirements use torch. If the project does not need it, set matrix.torch = []"
        )


def _applies(requirement: Requirement, cell: Cell) -> bool:
    """Whether the requirement's marker is true on some machine that can install the cell's wheel."""
    if requirement.marker is None:
        return True
    machine = {"extra": "", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": cell.cpu}
    # A stable-ABI wheel can be installed on any Python, so the marker must be tried with each.
    for python in [cell.python] if cell.python else PYTHONS:
        if requirement.marker.evaluate(machine | {"python_version": python, "python_full_version": f"{python}.0"}):
            return True
    return False
