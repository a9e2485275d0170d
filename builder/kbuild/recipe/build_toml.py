"""Reads Hugging Face's build.toml. Its older forms are brought to the newest, and only CUDA's part is kept."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbuild.errors import UsageError, suggestion
from kbuild.formats.toml import Key, TomlFile, lookup
from kbuild.model.build_toml import BUILD_TOML, CUTLASS_TAGS, NEWEST_EDITION, PYTHON_DEPENDS, BuildToml, CudaKernel

_BACKENDS = ("cann", "cpu", "cuda", "metal", "neuron", "rocm", "tpu", "xpu")
_OTHER_BACKENDS = tuple(name for name in _BACKENDS if name != "cuda")
_ARCH_FLAG = re.compile(r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)\b")
_USE_THEIR_BUILDER = "build it with Hugging Face's kernel-builder"


@dataclass(frozen=True)
class BuildFile:
    file: TomlFile
    build: BuildToml
    other_backends: tuple[str, ...]  # The project has code for these too, which kbuild leaves out.


def read_build_toml(folder: Path) -> BuildFile:
    file = TomlFile(folder / BUILD_TOML, "build file")
    _refuse_other_kinds(file)
    other_backends = _remove_other_backends(file)
    _bring_up_to_date(file.data)
    build = file.decode(BuildToml, NEWEST_EDITION)
    _check_names(file, ("general", "python-depends"), build.general.python_depends, PYTHON_DEPENDS)
    _check_names(file, ("general", "cuda", "python-depends"), build.general.cuda.python_depends, PYTHON_DEPENDS)
    _check_paths(file, ("torch",), build.torch.src, build.torch.include)
    for name, kernel in build.kernel.items():
        _check_kernel(file, name, kernel)
    return BuildFile(file, build, other_backends)


def _refuse_other_kinds(file: TomlFile) -> None:
    data = file.data
    if "general" not in data:
        fix = "start it with [general] and the kernel's name. If it belongs to another tool, add a pyproject.toml"
        raise UsageError("this is not the build.toml of a Hugging Face kernel", where=file.path, fix=fix)
    edition = str(lookup(data, "general", "edition") or "")
    if edition.isdecimal() and int(edition) > NEWEST_EDITION:
        message = f"edition {edition} is newer than this kbuild reads ({NEWEST_EDITION})"
        raise file.error(("general", "edition"), message, "upgrade kbuild")
    if "tvm-ffi" in data:
        fix = "start a project with `kbuild init --template ffi DIR`, and move the kernels into it"
        raise file.error(("tvm-ffi",), "kbuild builds only the kernels that have a [torch] binding", fix)
    if "torch-noarch" in data or lookup(data, "general", "universal") is True or data.keys() == {"general"}:
        raise UsageError(
            "this kernel is pure Python, and has nothing to compile", where=file.path, fix=_USE_THEIR_BUILDER
        )
    for table in (("general",), ("general", "cuda")):
        if lookup(data, *table, "kernel-depends"):
            message = "the kernel loads other kernels from the Hub, which a wheel cannot require"
            raise file.error((*table, "kernel-depends"), message, _USE_THEIR_BUILDER)


def _remove_other_backends(file: TomlFile) -> tuple[str, ...]:
    """Return their names. Their tables are not checked, so a key that is new in one of them stops nothing."""
    kernels = file.data.setdefault("kernel", {})
    if not isinstance(kernels, dict):
        raise file.error(("kernel",), "the kernels are not tables", "write each one as [kernel.NAME]")
    listed = lookup(file.data, "general", "backends")
    named = set()
    if listed is not None:
        for word in listed if isinstance(listed, list) else [listed]:
            named.add(_backend(file, ("general", "backends"), word))
    excludes_cuda = listed is not None and "cuda" not in named
    for name in list(kernels):
        word = lookup(kernels, name, "backend")
        backend = "cuda" if word is None else _backend(file, ("kernel", name, "backend"), word)
        if backend != "cuda":
            named.add(backend)
            del kernels[name]
    others = tuple(sorted(named - {"cuda"}))
    if excludes_cuda and kernels:
        raise file.error(("general", "backends"), "the project's backends do not include cuda", 'add "cuda" to them')
    if not kernels:
        message = "the project has no CUDA kernel" + (f", only code for {', '.join(others)}" if others else "")
        raise UsageError(
            message, where=file.path, fix=f'add a [kernel.NAME] with backend = "cuda", or {_USE_THEIR_BUILDER}'
        )
    return others


def _backend(file: TomlFile, key: Key, word: object) -> str:
    name = str(word).strip().lower()
    if name not in _BACKENDS:
        raise file.error(key, f"there is no backend '{word}'", suggestion(name, _BACKENDS))
    return name


def _bring_up_to_date(data: dict[str, Any]) -> None:
    general = data["general"]
    if isinstance(general, dict):
        for key in ("hub", "universal", "kernel-depends", *_OTHER_BACKENDS):
            general.pop(key, None)
        cuda = general.setdefault("cuda", {})
        if isinstance(cuda, dict):
            cuda.pop("kernel-depends", None)
            for bound in ("minver", "maxver"):  # Edition 2 has these in [general] itself.
                if f"cuda-{bound}" in general:
                    cuda[bound] = general.pop(f"cuda-{bound}")
    # Edition 4 has one version of the stable ABI, and edition 5 may have one for each backend.
    if isinstance(by_backend := lookup(data, "torch", "stable-abi"), dict):
        del data["torch"]["stable-abi"]
        for backend, version in by_backend.items():
            if backend.lower() == "cuda":
                data["torch"]["stable-abi"] = version


def _check_kernel(file: TomlFile, name: str, kernel: CudaKernel) -> None:
    key = ("kernel", name)
    _check_names(file, (*key, "depends"), kernel.depends, ["torch", *CUTLASS_TAGS])
    if len(CUTLASS_TAGS.keys() & kernel.depends) > 1:
        raise file.error((*key, "depends"), "the kernel depends on two versions of CUTLASS", "keep one of them")
    _check_paths(file, key, kernel.src, kernel.include)
    for index, flag in enumerate(kernel.cuda_flags):
        if _ARCH_FLAG.match(flag):
            fix = "remove the flag, and list the architecture in cuda-capabilities"
            raise file.error((*key, "cuda-flags", index), f"{flag} would add code that the wheel's name denies", fix)


def _check_names(file: TomlFile, key: Key, names: Sequence[str], known: Collection[str]) -> None:
    for index, name in enumerate(names):
        if name not in known:
            fix = f"use one of: {', '.join(known)}"
            raise file.error((*key, index), f"kbuild knows no dependency '{name}'", fix)


def _check_paths(file: TomlFile, table: Key, sources: Sequence[str], includes: Sequence[str]) -> None:
    for name, paths in (("src", sources), ("include", includes)):
        for index, path in enumerate(paths):
            if posixpath.normpath(path).split("/")[0] in ("", ".."):
                fix = "move it into the project, and give its path from the folder of build.toml"
                raise file.error((*table, name, index), f"{path} lies outside the project", fix)
