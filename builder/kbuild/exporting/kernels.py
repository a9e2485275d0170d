"""Writes each wheel as one variant of a kernel: a folder whose name says which torch, CUDA and CPU it is for."""

import base64
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kbuild.errors import UsageError
from kbuild.exporting.imports import made_relative
from kbuild.model.arch import dotted, sorted_archs
from kbuild.model.binaries import Library, fatbins_of, held_archs
from kbuild.model.build_toml import PYTHON_DEPENDS
from kbuild.model.events import Listener, Notice
from kbuild.model.symbols import PYTHON_SYMBOL
from kbuild.model.versions import cuda_label, major, numbers
from kbuild.model.wheel_facts import Metadata, WheelFacts
from kbuild.system.files import locked, remove_tree, sha256_file
from kbuild.wheel.layout import extract, import_names

_METADATA = "metadata.json"
_DEPENDS = {package: name for name, package in PYTHON_DEPENDS.items()}
_ONE_FOR_ALL = "a variant has no SM in its name: build one wheel for every family, with `kbuild build --sm all`"
_ENTRY = '''"""Written by `kbuild export`. It re-exports the package beside it."""

import importlib as _importlib

import torch as _torch  # Its libraries must be loaded first.
{check}
_package = _importlib.import_module(".{package}", __name__)
_kept = ("__all__", "__getattr__", "__version__")
globals().update({{name: value for name, value in vars(_package).items() if name[:2] != "__" or name in _kept}})
'''
_PYTHON_CHECK = """
if __import__("sys").version_info[:2] != (3, {minor}):
    raise ImportError("this kernel was built for Python 3.{minor}, which its variant's name cannot say")
"""


class Exported(Struct, frozen=True, kw_only=True):
    file: str
    sha256: str
    variant: str
    path: str
    archs: tuple[str, ...]


class ExportReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    folder: str
    variants: tuple[Exported, ...]


class Variant(Struct, frozen=True):
    """A verified wheel, with the names that `kernels` will know it by."""

    wheel: Path
    facts: WheelFacts
    metadata: Metadata
    kernel: str
    name: str
    archs: tuple[str, ...]

    @classmethod
    def of(cls, wheel: Path, facts: WheelFacts) -> "Variant":
        assert facts.metadata
        kernel: str = canonicalize_name(facts.metadata.name)
        if not re.match(r"[a-z].", kernel):  # `kernels` wants a letter first, and at least two characters.
            kernel = f"kernel-{kernel}"
        return cls(wheel, facts, facts.metadata, kernel, _variant_name(facts), _measured_archs(facts))


def write_variants(variants: list[Variant], root: Path, notify: Listener) -> ExportReport:
    build = root / "build"
    for index, variant in enumerate(variants):
        for other in variants[:index]:
            _refuse_clash(variant, other)
        _refuse_loss(variant, build / variant.name)
    build.mkdir(parents=True, exist_ok=True)
    with locked(build):
        written = [_write(variant, build / variant.name, notify) for variant in variants]
    return ExportReport(folder=str(root), variants=tuple(written))


def _variant_name(facts: WheelFacts) -> str:
    if (stamp := facts.stamp) is None:
        fix = "build it with kbuild: `kbuild init` writes the recipe for an existing project"
        raise UsageError(f"{facts.file} does not record the torch and CUDA that it was built for", fix=fix)
    if stamp.torch is None:
        # `kernels` also has tvm-ffi variants. They name one tvm-ffi version, which a wheel does not record, and they
        # are loaded from outside site-packages, where the search paths to NVIDIA's packages lead nowhere.
        fix = "publish the wheel itself, or set matrix.torch in the recipe and build it again"
        raise UsageError(f"{facts.file} was built without torch, and only torch extensions can be exported", fix=fix)
    release = "".join(map(str, numbers(stamp.torch_target or stamp.torch)[:2]))
    cxx_abi = "cxx11" if stamp.cxx11_abi else "cxx98"
    torch = f"torch-stable-abi{release}" if stamp.torch_target else f"torch{release}-{cxx_abi}"
    cpu = next(library.machine for library in facts.libraries if library.loadable)
    return f"{torch}-{cuda_label(stamp.cuda)}-{cpu}-linux"


def _measured_archs(facts: WheelFacts) -> tuple[str, ...]:
    """List the architectures in torch's spelling. PTX counts only if every fatbin has it."""
    fatbins = [fatbin for fatbin in fatbins_of(facts.libraries) if not fatbin.empty]
    ptx = set(held_archs(fatbins, "ptx")).intersection(*(fatbin.archs("ptx") for fatbin in fatbins))
    archs = sorted_archs([*held_archs(fatbins, "sass"), *ptx])
    return tuple(f"{dotted(arch)}+PTX" if arch in ptx else dotted(arch) for arch in archs)


def _refuse_clash(variant: Variant, other: Variant) -> None:
    both = f"{other.wheel.name} and {variant.wheel.name}"
    if variant.kernel != other.kernel:
        raise UsageError(f"{both} are different projects", fix="export each to a folder of its own")
    if variant.name == other.name:
        fix = "export one of them" if variant.archs == other.archs else _ONE_FOR_ALL
        raise UsageError(f"{both} would share the variant {variant.name}", fix=fix)


def _refuse_loss(variant: Variant, folder: Path) -> None:
    """An earlier export of the same kernel is replaced, unless it serves a GPU that this one does not."""
    if not os.path.lexists(folder):
        return
    try:
        earlier = json.loads((folder / _METADATA).read_bytes())
        lost = ", ".join(sorted(set(earlier["backend"]["archs"]) - set(variant.archs)))
        is_same_kernel = earlier["name"] == variant.kernel
    except (OSError, ValueError, LookupError, TypeError):
        is_same_kernel = False
    if not is_same_kernel:
        fix = "remove it, or name another --out"
        raise UsageError(f"{folder} holds something other than {variant.kernel}", fix=fix)
    if lost:
        message = f"{folder} serves {lost}, and {variant.wheel.name} would share that variant and does not"
        raise UsageError(message, fix=f"{_ONE_FOR_ALL}. Or remove the folder")


def _write(variant: Variant, target: Path, notify: Listener) -> Exported:
    facts = variant.facts
    with tempfile.TemporaryDirectory(prefix=".kbuild-", dir=target.parent) as scratch:
        folder = Path(scratch, "new")
        extract(variant.wheel, folder)
        if any(sha256_file(folder / member.path) != member.sha256 for member in facts.members):
            raise UsageError(f"{facts.file} changed while it was exported", fix="export it again")
        _make_loadable(folder, facts, variant.metadata.name)
        (folder / _METADATA).write_text(json.dumps(_kernel_metadata(variant, folder, notify), indent=2) + "\n")
        if target.exists():
            target.rename(Path(scratch, "old"))
        folder.rename(target)
    return Exported(file=facts.file, sha256=facts.sha256, variant=variant.name, path=str(target), archs=variant.archs)


def _make_loadable(folder: Path, facts: WheelFacts, project: str) -> None:
    """Add the entry point. The wheel's tree keeps its shape, so that its libraries still find each other."""
    members = [member.path for member in facts.members]
    packages = import_names(project, members, [library.member for library in facts.libraries])
    if not packages or {"__init__.py", _METADATA} & set(members):
        raise UsageError(f"{facts.file} has no package that `kernels` could load", fix="put its files into one")
    remove_tree(folder / facts.dist_infos[0] / "RECORD")  # The digest in metadata.json takes its place.
    own_modules = {re.split(r"[./]", name)[0] for name in members if name.endswith((".py", ".so"))}
    for name in members:
        if name.endswith(".py"):
            (folder / name).write_bytes(made_relative((folder / name).read_bytes(), name.count("/"), own_modules))
    one_python = re.search(r"-cp3(\d+)-cp3", facts.file)
    check = _PYTHON_CHECK.format(minor=one_python[1]) if one_python and any(map(_uses_python, facts.libraries)) else ""
    (folder / "__init__.py").write_text(_ENTRY.format(package=packages[0], check=check))


def _uses_python(library: Library) -> bool:
    """A library that only registers operators with torch loads in any Python, whatever the wheel's tag says."""
    if ".cpython-" in library.member or "libtorch_python.so" in library.needed:
        return True
    return any(PYTHON_SYMBOL.match(symbol.name) for symbol in library.imports)


def _kernel_metadata(variant: Variant, folder: Path, notify: Listener) -> dict[str, Any]:
    requirements = map(Requirement, variant.metadata.requires)
    required = {canonicalize_name(item.name) for item in requirements if "extra" not in str(item.marker)} - {"torch"}
    if undeclared := sorted(required - _DEPENDS.keys()):
        notify(Notice(f"`kernels` cannot require {', '.join(undeclared)}: its users must install that", warning=True))
    hashes = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            hashes[str(path.relative_to(folder))] = base64.b64encode(bytes.fromhex(sha256_file(path))).decode()
    return {
        "name": variant.kernel,
        "id": f"_{variant.kernel.replace('-', '_')}_cuda_{variant.facts.sha256[:12]}",
        "version": major(variant.metadata.version),
        "license": variant.metadata.license.partition("\n")[0] or "unknown",
        "python-depends": sorted(_DEPENDS[name] for name in required if name in _DEPENDS),
        "backend": {"type": "cuda", "archs": variant.archs},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
