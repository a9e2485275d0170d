"""Runs NVRTC in a process for each compile, and caches its results and precompiled headers by content."""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from kbuild import shipped
from kbuild.errors import CannotCheckError
from kbuild.model.diagnostics import Diagnostic
from kbuild.nvrtc.log import read_diagnostics
from kbuild.system import cache
from kbuild.system.files import write_atomic
from kbuild.system.process import Command, run

INSTALL = "pip install 'kbuild[compile]', which brings cuda-bindings, NVRTC, nvdisasm and CUDA's headers"
_QUERY_PERSONALITY = ctypes.c_ulong(0xFFFFFFFF)
_ADDR_NO_RANDOMIZE = 0x40000
_MOST_HEADERS = 8  # A precompiled header of CUTLASS takes 0.3 GB.


class Unit(Struct, frozen=True, kw_only=True):
    name: str  # Messages call the source by this name.
    source: str
    options: tuple[str, ...]
    kernels: tuple[str, ...] = ()  # NVRTC instantiates these templates.
    shims: dict[str, str] = {}  # These texts stand in for the headers that they are named after.
    headers: str | None  # This is a digest of all that the source may include, or None if that is not known.


class Compiled(Struct, frozen=True, kw_only=True):
    log: str
    diagnostics: list[Diagnostic]
    cubin: bytes  # This is empty after an error.
    ptx: bytes
    precompiled: bool
    cached: bool = False


class Nvrtc:
    def __init__(self, use_cache: bool) -> None:
        bindings = package_folders("cuda.bindings")
        if not bindings:
            raise CannotCheckError("`kbuild compile` needs cuda-bindings, which is not installed", fix=INSTALL)
        headers = _cuda_headers()
        self.includes = [folder for folder in (headers, headers / "cccl") if folder.is_dir()]
        installed = [*bindings, *self.includes, *headers.parent.glob("lib*/libnvrtc.so*"), Path(__file__)]
        self._id = [f"{path} {path.stat().st_mtime_ns}" for path in installed]
        self._use_cache = use_cache

    def compile(self, unit: Unit) -> Compiled:
        options = (*unit.options, *(f"-I{folder}" for folder in self.includes), "--ptxas-options=-v")
        unit = structs.replace(unit, options=options)
        if not self._use_cache or unit.headers is None:
            return _run(unit)
        with cache.using("nvrtc", "results") as results, cache.using("nvrtc", "headers") as headers:
            entry = results / self._key(unit)
            with contextlib.suppress(OSError, msgspec.DecodeError):
                return structs.replace(msgspec.msgpack.decode(entry.read_bytes(), type=Compiled), cached=True)
            # NVRTC compares the directives at the top with those that it precompiled, but not the headers' text.
            top = re.findall(r"(?m)^[ \t]*#.*", re.split(r"(?m)^[ \t]*[A-Za-z_]", unit.source, maxsplit=1)[0])
            header = headers / self._key(top, str(Path(unit.name).parent), options, unit.shims, unit.headers)
            precompile = any("include" in line for line in top) and _fix_addresses()
            compiled = _run(unit, header if precompile else None)
            if compiled.cubin:
                write_atomic(entry, msgspec.msgpack.encode(compiled))
            return compiled

    def _key(self, *parts: object) -> str:
        return hashlib.sha256(msgspec.json.encode((self._id, parts))).hexdigest()


def package_folders(package: str) -> list[Path]:
    with contextlib.suppress(ModuleNotFoundError):
        if spec := importlib.util.find_spec(package):
            return list(map(Path, spec.submodule_search_locations or ()))
    return []


def _cuda_headers() -> Path:
    homes = [folder / "cu13" for folder in package_folders("nvidia")]
    for home in filter(None, [*homes, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]):
        folder = Path(home, "include")
        if (folder / "crt").is_dir() and ((folder / "cuda/std").is_dir() or any(folder.glob("*/cuda/std"))):
            return folder
    raise CannotCheckError("`kbuild compile` needs CUDA's headers, which are not installed", fix=INSTALL)


def _fix_addresses() -> bool:
    """Turn off random addresses for the processes that this worker thread starts. Docker's default profile refuses.

    A precompiled header holds pointers, so NVRTC can use it only if the heap is in the same place again.
    """
    personality = ctypes.CDLL(None).personality
    current = personality(_QUERY_PERSONALITY)
    return bool(current >= 0 and personality(current | _ADDR_NO_RANDOMIZE) >= 0)


def _run(unit: Unit, header: Path | None = None) -> Compiled:
    """NVRTC uses the precompiled header if it exists, and otherwise makes it."""
    existed = header is not None and header.exists()
    if header:
        header.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kbuild-", dir=header and header.parent) as folder:
        request = msgspec.json.encode({**msgspec.to_builtins(unit), "folder": folder, "pch": header and str(header)})
        result = run(Command([sys.executable, shipped.FOLDER / "run_nvrtc.py"]), feed=lambda pipe: pipe.write(request))
        if not result.ok and header and existed:  # A damaged header can crash NVRTC.
            header.unlink(missing_ok=True)
            return _run(unit)
        if not result.ok:
            raise CannotCheckError("NVRTC does not work here", fix=INSTALL, output=result.tail(3))
        log = Path(folder, "log").read_text(errors="replace")
        cubin = Path(folder, "cubin").read_bytes()
        ptx = Path(folder, "ptx").read_bytes()
        used = "using precompiled header" in log
        if header and existed and not used:
            header.unlink(missing_ok=True)
        elif header:
            _keep_header(header, Path(folder, "new.pch"))
    log = re.sub(r"(?m)^.*(using|creating) precompiled header.*\n?", "", log)
    diagnostics = read_diagnostics(log, unit.name, failed=not cubin)
    return Compiled(log=log, diagnostics=diagnostics, cubin=cubin, ptx=ptx, precompiled=used)


def _keep_header(header: Path, new: Path) -> None:
    """Mark the header as the most recently used, and remove the oldest ones."""
    with contextlib.suppress(FileNotFoundError):  # Another kbuild may be doing the same.
        if new.exists():
            new.rename(header)
        os.utime(header)
        for old in sorted(header.parent.glob("[!.]*"), key=os.path.getmtime)[:-_MOST_HEADERS]:
            old.unlink()
