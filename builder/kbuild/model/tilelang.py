"""TileLang kernels: what is to be lowered, and what comes back from the sandbox."""

from typing import Annotated, Any

from msgspec import Struct

from kbuild.model import gpus
from kbuild.model.arch import capability_of
from kbuild.model.cells import Cell, known_families
from kbuild.model.forms import form
from kbuild.model.recipe import ArgumentSet, Recipe

TILELANG_VERSION = "0.1.15"  # Exact, because lowering without a GPU uses its internals.

# A number, a parameter's or symbol's name, or [operator, operand...].
Expr = Any
Name = Annotated[str, form(r"[A-Za-z_][A-Za-z0-9_]*", "a name")]


class Task(Struct, frozen=True, kw_only=True):
    """One argument set for one architecture."""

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
    dtype: Name  # As torch calls it.
    shape: tuple[Expr, ...] | None = None  # None for a scalar.
    strides: tuple[Expr, ...] = ()
    alignment: int = 1
    written: bool = False
    output: bool = False


class Symbol(Struct, frozen=True, kw_only=True):
    name: Name
    dtype: Name
    value: Expr  # From the inputs' sizes and strides.


class Entry(Struct, frozen=True, kw_only=True):
    """One __global__ function."""

    shared_memory: int  # Static and dynamic.
    waits: bool  # For the kernel before it, so that it may be started early.
    cooperative: bool


class Lowered(Struct, frozen=True, kw_only=True):
    source: str  # Device code.
    params: tuple[Param, ...]
    symbols: tuple[Symbol, ...]
    assumptions: tuple[Expr, ...]
    entries: dict[Name, Entry]
    steps: tuple[
        Expr, ...
    ]  # ["launch", entry, args, sizes], ["if", test, steps, steps], ["for", name, from, to, by, steps]
    flags: tuple[str, ...]
    includes: tuple[str, ...]
    clashing: tuple[Name, ...]  # Functions that TileLang's headers define in every file.


def plan_tasks(recipe: Recipe, cell: Cell) -> list[Task]:
    tasks, families = [], known_families(recipe)
    for arch in cell.archs:
        gpu = capability_of(arch)
        homes = [name for name in cell.families if gpu in map(capability_of, families[name].archs)]
        sm_count, shared_memory = _device(recipe, gpu, homes)
        facts = {"{sm_count}": sm_count, "{shared_memory}": shared_memory}
        for name, kernel in sorted(recipe.tilelang.kernels.items()):
            tasks += [
                Task(
                    kernel=name,
                    index=index,
                    factory=kernel.factory,
                    args={
                        key: facts.get(value, value) if isinstance(value, str) else value
                        for key, value in sorted((kernel.args | each.args).items())
                    },
                    outputs=kernel.outputs,
                    arch=arch,
                    sm_count=sm_count,
                    shared_memory=shared_memory,
                )
                for index, each in enumerate(kernel.sets or [ArgumentSet()])
                if not (each.families or each.sm)
                or set(homes) & set(each.families)
                or gpu in map(capability_of, each.sm)
            ]
    return tasks


def _device(recipe: Recipe, gpu: gpus.Capability, families: list[str]) -> tuple[int, int]:
    """The table's, then the family's, then the architecture's own."""
    sm_count, shared_memory = gpus.device_facts(gpu)
    for name in (*families, f"{gpu[0]}{gpu[1]}"):
        if given := recipe.tilelang.devices.get(name):
            sm_count, shared_memory = given.sm_count or sm_count, given.shared_memory or shared_memory
    return sm_count, shared_memory
