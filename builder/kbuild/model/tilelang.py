"""Describes the TileLang kernels that are to be lowered to CUDA, and what comes back from the sandbox."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Struct

from kbuild.model import gpus
from kbuild.model.arch import capability_of
from kbuild.model.cells import Cell, known_families
from kbuild.model.forms import form
from kbuild.model.recipe import ArgumentSet, Recipe


class Version(Struct, frozen=True, kw_only=True):
    """What sets one version of TileLang apart from the others."""

    ffi: str = ""  # The versions of apache-tvm-ffi that it works with, if its own requirement allows others.
    own_modules: tuple[str, ...] = ()  # Packages import these modules, which later versions removed.
    checks_assumptions: bool = True  # Whether its host code checks each T.assume, so that kbuild finds them there.


# Each version is exact, because lowering without a GPU uses TileLang's internals.
VERSIONS = {
    "0.1.11": Version(ffi="==0.1.10", own_modules=("tilelang.utils.target",), checks_assumptions=False),
    "0.1.15": Version(),
    "0.1.16": Version(),
}


def requirements_of(version: str) -> tuple[str, ...]:
    """A version that is not in the table is refused later, with its place in the recipe."""
    ffi = VERSIONS.get(version, Version()).ffi
    return (f"tilelang=={version}", f"apache-tvm-ffi{ffi}") if ffi else (f"tilelang=={version}",)


# An expression is a number, the name of a parameter or symbol, or a list [operator, operand...].
Expr = Any
Name = Annotated[str, form(r"[A-Za-z_][A-Za-z0-9_]*", "a name")]


class Task(Struct, frozen=True, kw_only=True):
    """A task lowers one of a kernel's argument sets for one architecture."""

    kernel: str
    index: int
    factory: str
    args: dict[str, Any]
    outputs: tuple[int, ...] | None
    arch: str
    sm_count: int
    shared_memory: int

    @property
    def call(self) -> str:
        return f"{self.kernel}({', '.join(f'{name}={value!r}' for name, value in self.args.items())})"


class Param(Struct, frozen=True, kw_only=True):
    name: Name
    dtype: Name  # This is torch's name for the type.
    shape: tuple[Expr, ...] | None = None  # A scalar has no shape.
    strides: tuple[Expr, ...] = ()
    alignment: int = 1
    written: bool = False
    output: bool = False

    @property
    def schema_type(self) -> str:
        if self.shape is not None:
            return "Tensor"
        if "float" in self.dtype:
            return "float"
        return "bool" if self.dtype == "bool" else "int"


class Symbol(Struct, frozen=True, kw_only=True):
    name: Name
    dtype: Name
    value: Expr  # It is computed from the inputs' sizes and strides.


class Entry(Struct, frozen=True, kw_only=True):
    shared_memory: int  # This counts the static and the dynamic part.
    waits: bool  # A kernel that waits for the one before it may be started early.
    cooperative: bool


class Lowered(Struct, frozen=True, kw_only=True):
    source: str  # This is the device code.
    params: tuple[Param, ...]
    symbols: tuple[Symbol, ...]
    assumptions: tuple[Expr, ...]
    entries: dict[Name, Entry]  # Each __global__ function has one.
    # A step is ["launch", entry, args, sizes], ["if", test, steps, steps] or ["for", name, from, to, by, steps].
    steps: tuple[Expr, ...]
    flags: tuple[str, ...]
    includes: tuple[str, ...]
    clashing: tuple[Name, ...]  # TileLang's headers define these functions in every file.


class Listed(Struct, frozen=True, kw_only=True):
    """One call of a factory in a package's list of specialisations."""

    key: str  # The wheel recognises the call by this.
    text: str
    name: str
    file: str  # The factory's file in the wheel.
    package: Annotated[str, form(r"\w+(/\w+)*", "a package's folder")]  # The outermost one that holds that file.
    eager: bool
    sizes: tuple[tuple[str, str, int, int], ...]  # Each is a tensor, "shape" or "stride", an axis, and its fixed value.
    digest: Annotated[str, form(r"[0-9a-f]{64}", "a sha256")]


class LoweredCall(Struct, frozen=True, kw_only=True):
    """All that TileLang's JIT makes of a call, apart from the compilers' output."""

    label: Annotated[str, form(r"[0-9a-f]+", "hexadecimal digits")]  # The names of its kernels hold this.
    source: str
    flags: tuple[str, ...]
    host_source: str  # This C function checks the arguments and launches the kernels.
    host_includes: tuple[str, ...]
    module_header: str  # In hexadecimal, the table of kernels that TVM keeps before the GPU code.
    signature: str  # The prim_func without its body, in TVM's JSON.
    outputs: tuple[int, ...]
    shared_memory: int
    uses_sm_count: bool


class Recorded(Struct, frozen=True, kw_only=True):
    """A call that `kbuild record` saw. It has either a line for the list, or the reason why it has none."""

    module: str
    name: str
    imports: tuple[str, ...] = ()
    line: str = ""
    problem: str = ""


def plan_tasks(recipe: Recipe, cell: Cell) -> Iterator[Task]:
    for arch, (name, kernel) in itertools.product(cell.archs, sorted(recipe.tilelang.kernels.items())):
        gpu = capability_of(arch)
        families = _families_with(recipe, cell, gpu)
        sm_count, shared_memory = device_facts(recipe, cell, arch)
        facts = {"{sm_count}": sm_count, "{shared_memory}": shared_memory}
        for index, given in enumerate(kernel.sets or [ArgumentSet()]):
            is_listed = set(families) & set(given.families) or gpu in map(capability_of, given.sm)
            if is_listed or not (given.families or given.sm):
                args = sorted((kernel.args | given.args).items())
                yield Task(
                    kernel=name,
                    index=index,
                    factory=kernel.factory,
                    args={key: facts.get(str(value), value) for key, value in args},
                    outputs=kernel.outputs,
                    arch=arch,
                    sm_count=sm_count,
                    shared_memory=shared_memory,
                )


def _families_with(recipe: Recipe, cell: Cell, gpu: gpus.Capability) -> list[str]:
    known = known_families(recipe)
    return [family for family in cell.families if gpu in map(capability_of, known[family].archs)]


def device_facts(recipe: Recipe, cell: Cell, arch: str) -> tuple[int, int]:
    """The recipe's facts for the architecture override those for its family, which override kbuild's own."""
    gpu = capability_of(arch)
    sm_count, shared_memory = gpus.device_facts(gpu)
    for name in (*_families_with(recipe, cell, gpu), f"{gpu[0]}{gpu[1]}"):
        if given := recipe.tilelang.devices.get(name):
            sm_count = given.sm_count or sm_count
            shared_memory = given.shared_memory or shared_memory
    return sm_count, shared_memory
