"""`kbuild compile` sends device code through NVRTC for quick feedback. It needs no GPU and makes no wheel."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike, Words, split
from kbuild.nvrtc.driver import compile_file
from kbuild.nvrtc.work import CompileOptions, UnitResult
from kbuild.planning.options import SandboxOptions


class CompileReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    units: tuple[UnitResult, ...]

    @property
    def ok(self) -> bool:
        return all(unit.ok for unit in self.units)


def compile(
    file: PathLike,
    *,
    sm: Words = (),
    recipe: PathLike | None = None,
    include: Sequence[PathLike] = (),
    define: Sequence[str] = (),
    option: Sequence[str] = (),
    kernel: Sequence[str] = (),
    emit: Words = (),
    sass: bool = False,
    out: PathLike = ".",
    runner: str | None = None,
    python: PathLike | None = None,
    no_cache: bool = False,
    notify: Listener = ignore,
) -> CompileReport:
    """Compile a CUDA file, or a TileLang kernel given by its name or file. The compiler's errors are in the report."""
    options = CompileOptions(
        sm=split(sm),
        include=[Path(folder).absolute() for folder in include],
        flags=(*(f"-D{macro}" for macro in define), *option),
        kernels=tuple(kernel),
        emit=split(emit),
        shows_sass=sass,
        out=Path(out),
        use_cache=not no_cache,
        sandbox=SandboxOptions(runner=runner, python=python),
    )
    return CompileReport(units=compile_file(str(file), recipe, options, notify))
