"""Hashes kbuild's own code for the caches' keys. Only the code that can change a wheel counts."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
import packaging
import pyproject_metadata

from kbuild.model.manifest import Builder
from kbuild.version import __version__

PACKAGE = Path(__file__).parents[1]

# A file counts unless it starts with one of these, so that new code is safe by default.
_CANNOT_CHANGE_A_WHEEL = (
    # These show results, or work on wheels that are already built.
    *("__init__.py", "__main__.py", "errors.py", "model/events.py", "cli/", "ui/", "commands/", "templates/"),
    *("releasing/", "testing/", "publishing/", "installing/", "bundles/", "exporting/", "nvrtc/", "scaffold/"),
    *("developing/", "shipped/editable.py"),
    *("targets/", "store/", "cluster/", "diagnosing/", "model/store.py", "model/receipt.py", "model/fleet.py", "host/"),
    *("formats/signing.py", "formats/provenance.py", "formats/html.py", "system/cache_usage.py"),
    *("shipped/run_", "shipped/probe.py", "wheel/inspection.py", "wheel/sections.py"),
    *("compiling/report.py", "compiling/remote.py", "compiling/reproduce.py", "compiling/image.py"),
    *("compiling/discovery.py", "compiling/timeline.py", "workspace/steps/advice.py"),
    *("binary/cubin.py", "model/kernels.py", "model/changes.py", "wheel/kernels.py", "wheel/origin.py"),
    *("model/benchmark.py", "shipped/launch_observer.py"),
    *("backends/tilelang/recording.py", "shipped/tilelang/record.py"),
    # These decide the recipe, the cell and the lock, which are in the key themselves.
    *("planning/", "model/recipe.py", "formats/toml.py", "recipe/find.py", "recipe/resolve.py", "recipe/lockfile.py"),
    # These only explain a failure.
    *("backends/pep517/causes.py", "backends/causes.py", "backends/cuda_libraries.py", "recipe/survey.py"),
)
# The gate's checks can refuse a wheel but cannot change it, so they have a hash of their own.
_CHECKS = ("checks/", "model/findings.py")
# These checks also decide which libraries are bundled into a wheel.
_CHECKS_THAT_BUNDLE = ("checks/policy.py", "checks/platform.py", "checks/loading.py", "checks/loader/absent.py")


def can_change_a_wheel(name: str) -> bool:
    """`name` is a path within the kbuild package."""
    return name in _CHECKS_THAT_BUNDLE or not name.startswith(_CANNOT_CHANGE_A_WHEEL + _CHECKS)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()


@functools.cache
def this_kbuild() -> Builder:
    paths = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h", ".cmake", ".sh", ".json")]
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in paths)
    return Builder(
        version=__version__,
        digest=_hash_files(filter(can_change_a_wheel, names)),
        libraries={"packaging": packaging.__version__, "pyproject-metadata": pyproject_metadata.__version__},
        checks=_hash_files(name for name in names if name.startswith(_CHECKS)),
    )


def _hash_files(names: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        digest.update(name.encode() + b"\0" + (PACKAGE / name).read_bytes())
    return digest.hexdigest()
