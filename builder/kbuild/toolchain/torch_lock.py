"""Pinning torch and its dependencies, for every Python at once."""

import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.utils import parse_wheel_filename

from kbuild.errors import FailedError, UsageError
from kbuild.model.cells import Cell
from kbuild.model.lock import LockedFile, LockedTorch, PythonPackage
from kbuild.model.versions import labelled_cuda, major
from kbuild.system.files import sha256_file
from kbuild.toolchain.index import INDEX_FIX, torch_index_variable, uv_online


def lock_torch(cell: Cell) -> LockedTorch:
    platform = f"platform_machine == '{cell.cpu}' and sys_platform == 'linux'"
    options = ["--universal", "--python-version=3.10", f"--python={sys.executable}", "--only-binary=:all:"]
    args = ["pip", "compile", "-", "--format=pylock.toml", "--no-header", *options]
    result = uv_online(args, cell.cuda, f"torch=={cell.torch}; {platform}")
    if not result.ok:
        if "No solution found" in result.stderr:
            raise UsageError(
                f"the index has no torch {cell.torch} for {cell.cpu}", fix="check matrix.torch", output=result.tail()
            )
        raise FailedError(f"torch {cell.torch} cannot be looked up", fix=INDEX_FIX, output=result.tail())
    packages = [_package(entry, cell.cpu, platform) for entry in msgspec.toml.decode(result.stdout)["packages"]]
    packages = [package for package in packages if package.wheels]
    torch = next((package for package in packages if package.name == "torch"), None)
    runtime = next((p.version for p in packages if p.name.startswith("nvidia-cuda-runtime")), "")
    built_for = torch and (labelled_cuda(torch.version) or ".".join(runtime.split(".")[:2]))
    if torch is None or not built_for:
        raise UsageError(f"the index has no CUDA build of torch {cell.torch} for {cell.cpu}", fix=other_index(cell))
    return LockedTorch(
        version=cell.torch,
        cuda=cell.cuda,
        cpu=cell.cpu,
        built_for=built_for,
        torch=torch,
        dependencies=tuple(package for package in packages if package is not torch),
    )


def other_index(cell: Cell) -> str:
    return (
        f"set {torch_index_variable(cell.cuda)} to the index of torch's builds for CUDA {cell.cuda},"
        " and run `kbuild lock --upgrade`. Or exclude this pair in the matrix"
    )


def wheel_for(locked: LockedTorch, cell: Cell) -> LockedFile:
    """The torch wheel that a cell is compiled against."""
    if cell.python and major(locked.built_for) != major(cell.cuda):
        raise UsageError(
            f"the index's torch {cell.torch} is built for CUDA {locked.built_for}, not {cell.cuda}",
            fix=other_index(cell),
        )
    tag = cell.python_tag if cell.python else "cp312"
    fitting = [wheel for wheel in locked.torch.wheels if f"-{tag}-{tag}-" in wheel.file]
    if cell.python and not fitting:
        raise UsageError(
            f"torch {cell.torch} has no wheel for Python {cell.python}", fix="exclude this pair in the matrix"
        )
    # The headers are the same for every Python.
    return (fitting or locked.torch.wheels)[0]


def _package(entry: dict[str, Any], cpu: str, platform: str) -> PythonPackage:
    wheels = []
    for wheel in entry.get("wheels", ()):
        location = wheel.get("path") or unquote(urlsplit(wheel["url"]).path)
        file = wheel.get("name") or location.rpartition("/")[2]
        if not any(re.fullmatch(rf"any|(many)?linux\w*_{cpu}", tag.platform) for tag in parse_wheel_filename(file)[3]):
            continue
        local = "path" in wheel or wheel["url"].startswith("file:")
        sha256 = wheel.get("hashes", {}).get("sha256") or (local and sha256_file(Path(location)))
        if not sha256:
            raise FailedError(f"the index gives no sha256 for {file}", fix="lock against an index that lists hashes")
        wheels.append(LockedFile(file=file, sha256=sha256, size=wheel.get("size", 0)))
    # What is true of the whole entry need not be said of each package.
    marker = entry.get("marker", "").replace(f" and {platform}", "").replace(platform, "")
    return PythonPackage(
        name=entry["name"],
        version=entry["version"],
        marker="" if marker == "python_full_version >= '3.10'" else marker,
        wheels=tuple(sorted(wheels, key=lambda wheel: wheel.file)),
    )
