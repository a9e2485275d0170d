"""Decides how each source of a build.toml project is compiled for one cell."""

import posixpath
import re
from dataclasses import dataclass

from kbuild.backends.kernels.capabilities import Target, known_capabilities, sass_of, targets_of
from kbuild.model.arch import sorted_archs
from kbuild.model.build_toml import BuildToml, CudaKernel
from kbuild.model.cells import Cell
from kbuild.model.versions import numbers

_CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")
COMPILED_SUFFIXES = (".cu", ".c", *_CXX_SUFFIXES)  # build.toml lists headers among the sources too.
_THREADS = re.compile(r"(--threads=|-t=?)[0-9]+")
_FIRST_CUDA_WITH_TEMPLATE_STUBS = (12, 8)


@dataclass(frozen=True, kw_only=True)
class Unit:
    source: str  # This path and the includes are relative to the project's folder.
    includes: tuple[str, ...]
    flags: tuple[str, ...]
    cutlass: str | None
    targets: tuple[Target, ...]  # Only a CUDA source has any.


def plan_units(build: BuildToml, cell: Cell) -> list[Unit]:
    """A source that several kernels list is compiled once, with the settings of them all."""
    torch = build.torch
    binding = CudaKernel(backend="cuda", src=torch.src, include=torch.include, cxx_flags=torch.cxx_flags)
    owners: dict[str, list[CudaKernel]] = {}
    for kernel in (binding, *build.kernels_for(cell.cuda).values()):
        for source in dict.fromkeys(map(posixpath.normpath, kernel.src)):
            if source.endswith(COMPILED_SUFFIXES):
                owners.setdefault(source, []).append(kernel)
    return [_unit(build, cell, source, kernels) for source, kernels in owners.items()]


def source_archs(units: list[Unit], cell: Cell) -> dict[str, tuple[str, ...]]:
    """The CUDA sources that lack some of the cell's architectures, by their names in their fatbins."""
    listed = {re.sub(r"[^A-Za-z0-9_./+-]", "_", unit.source): sass_of(unit.targets) for unit in units if unit.targets}
    return {name: archs for name, archs in listed.items() if archs != cell.archs}


def _unit(build: BuildToml, cell: Cell, source: str, kernels: list[CudaKernel]) -> Unit:
    includes: list[str] = []
    flags: list[str] = []
    for kernel in kernels:
        includes += map(posixpath.normpath, kernel.include)
        if source.endswith(".cu"):
            flags += [flag for flag in kernel.cuda_flags if _is_passed_on(flag, cell.cuda)]
        elif source.endswith(_CXX_SUFFIXES):
            flags += kernel.cxx_flags
    # Hugging Face's builder shows CUTLASS to every source, and bindings include it without saying so.
    cutlasses = [*(kernel.cutlass for kernel in kernels), *reversed(build.cutlasses)]
    return Unit(
        source=source,
        includes=tuple(dict.fromkeys(includes)),
        flags=tuple(flags),
        cutlass=next(filter(None, cutlasses), None),
        targets=_targets(kernels, cell) if source.endswith(".cu") else (),
    )


def _is_passed_on(flag: str, cuda: str) -> bool:
    if flag.startswith("-static-global-template-stub"):  # An older nvcc has no such stubs, and refuses the flag.
        return numbers(cuda) >= _FIRST_CUDA_WITH_TEMPLATE_STUBS
    return not _THREADS.fullmatch(flag)  # kbuild shares the cores out itself.


def _targets(kernels: list[CudaKernel], cell: Cell) -> tuple[Target, ...]:
    by_code: dict[str, Target] = {}
    for kernel in kernels:
        for target in targets_of(kernel, cell.archs, cell.ptx, cell.cuda):
            code = target.real or f"ptx{target.virtual}"
            by_code[code] = max(by_code.get(code, target), target, key=lambda one: (numbers(one.virtual), one.virtual))
    if by_code:
        return tuple(by_code.values())
    # The binding links the file's host code even in a wheel for other GPUs, and nvcc must then emit at least PTX.
    return (Target(sorted_archs(known_capabilities(kernels[0], cell.cuda))[0], None),)
