"""Compiles one source for one architecture, and writes the files that the user asked for."""

import time
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, structs

from kbuild.errors import UsageError, suggestion
from kbuild.model.diagnostics import Diagnostic
from kbuild.nvrtc.compiler import Nvrtc, Unit
from kbuild.nvrtc.host_code import retry_without_host_code
from kbuild.nvrtc.log import KernelUse, kernel_uses
from kbuild.nvrtc.sass import annotated_sass
from kbuild.planning.options import SandboxOptions
from kbuild.system.files import write_atomic

_SUFFIXES = {"cubin": "cubin", "ptx": "ptx", "sass": "sass", "source": "cu"}


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    sm: list[str]
    include: list[Path]
    flags: tuple[str, ...]
    kernels: tuple[str, ...]  # The templates of a CUDA file to instantiate.
    emit: list[str]
    shows_sass: bool
    out: Path
    use_cache: bool
    sandbox: SandboxOptions  # TileLang kernels are lowered there.

    def __post_init__(self) -> None:
        if unknown := [kind for kind in self.emit if kind not in _SUFFIXES]:
            raise UsageError(f"'{unknown[0]}' cannot be written", where="--emit", fix=suggestion(unknown[0], _SUFFIXES))


class Work(Struct, frozen=True, kw_only=True):
    name: str
    stem: str  # The names of the written files start with this.
    arch: str
    unit: Unit
    shared_memory: dict[str, int] = {}  # Only TileLang knows a kernel's total, with the dynamic part.


class UnitResult(Struct, frozen=True, kw_only=True):
    name: str  # This is the file, or the call of the TileLang factory.
    arch: str
    ok: bool
    cached: bool
    precompiled_header: bool
    seconds: float
    kernels: tuple[KernelUse, ...]
    diagnostics: tuple[Diagnostic, ...]
    written: tuple[str, ...]
    sass: str = ""  # On request, this is the machine code with the source's lines.


def compile_work(nvrtc: Nvrtc, work: Work, options: CompileOptions) -> tuple[UnitResult, str]:
    """Return the result, and a warning for the user if there is one."""
    started = time.monotonic()
    is_tilelang = bool(work.shared_memory)
    needs_sass = options.shows_sass or "sass" in options.emit
    flags = (f"-arch=sm_{work.arch}", *work.unit.options, *options.flags, *(["-lineinfo"] if needs_sass else []))
    unit = structs.replace(work.unit, options=flags, kernels=() if is_tilelang else options.kernels)
    compiled = nvrtc.compile(unit)
    warning = ""
    if not compiled.cubin and not is_tilelang:
        compiled, warning = retry_without_host_code(nvrtc, unit, compiled)
    if not compiled.cubin and any(name.startswith(("torch/", "ATen/", "c10/")) for name in unit.shims):
        warning = "NVRTC cannot compile torch's headers, so they were left out. Give kernels pointers and sizes"
    sass = annotated_sass(compiled.cubin, unit) if needs_sass and compiled.cubin else ""
    contents = {"cubin": compiled.cubin, "ptx": compiled.ptx, "sass": sass.encode(), "source": unit.source.encode()}
    files = {options.out / f"{work.stem}.sm_{work.arch}.{_SUFFIXES[kind]}": contents[kind] for kind in options.emit}
    written = [path for path in files if files[path]]
    for path in written:
        write_atomic(path, files[path])
    result = UnitResult(
        name=work.name,
        arch=work.arch,
        ok=bool(compiled.cubin),
        cached=compiled.cached,
        precompiled_header=compiled.precompiled and not compiled.cached,
        kernels=kernel_uses(compiled.log, work.shared_memory) if compiled.cubin else (),
        diagnostics=tuple(compiled.diagnostics),
        written=tuple(map(str, written)),
        sass=sass if options.shows_sass else "",
        seconds=round(time.monotonic() - started, 3),
    )
    return result, warning
