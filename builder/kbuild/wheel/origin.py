"""Finds which tools and settings made a wheel, from its stamp, its bill of materials, its cubins and its manifest."""

import contextlib
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from kbuild.errors import KbuildError
from kbuild.formats import documents
from kbuild.formats.sbom import SBOM_FILE
from kbuild.model.events import ignore
from kbuild.model.manifest import MANIFEST_SUFFIX, MANIFEST_VERSION, Manifest
from kbuild.model.wheel_facts import WheelFacts
from kbuild.wheel.archive import Archive
from kbuild.wheel.kernels import WheelKernels
from kbuild.wheel.reader import MAX_TEXT_BYTES

# A bill of materials names each tool by its package, or under the host runner by its role.
_TOOLS = {"nvcc": r"nvcc|cuda-nvcc(-tools)?", "C++ compiler": r"cxx|gxx_impl_.*"}
_BUILD_FILES = re.compile(r"(.*/)?(CMakeLists\.txt|setup\.py|meson\.build|.*\.cmake)")


class Origin(Struct, frozen=True):
    tools: dict[str, str]  # A tool that the wheel does not name is left out.
    settings: dict[str, str] | None  # This is None if the wheel's manifest is not beside it.


class _Component(Struct):
    name: str = ""
    version: str = ""


class _BillOfMaterials(Struct):
    components: list[_Component] = []


def read_origin(path: Path, facts: WheelFacts, kernels: WheelKernels) -> Origin:
    tools = {}
    if kernels.compilers:
        tools["CUDA"] = ", ".join(sorted({version.rpartition(".")[0] for version in kernels.compilers}))
        tools["nvcc"] = ", ".join(sorted(kernels.compilers))
        tools["ptxas options"] = "; ".join(sorted(options or "none" for options in kernels.options))
    if facts.stamp:
        tools |= {"CUDA": facts.stamp.cuda, "torch": facts.stamp.torch or "none"}
        for component in _components(path, facts):
            for tool, pattern in _TOOLS.items():
                if re.fullmatch(pattern, component.name):
                    tools.setdefault(tool, component.version)
    return Origin(tools, _settings(path, facts))


def _components(path: Path, facts: WheelFacts) -> list[_Component]:
    with path.open("rb") as file, contextlib.suppress(msgspec.DecodeError):
        archive = Archive(file)
        for entry in archive.entries:
            if entry.name == f"{facts.dist_infos[0]}/{SBOM_FILE}" and entry.size <= MAX_TEXT_BYTES:
                return msgspec.json.decode(b"".join(archive.chunks(entry)), type=_BillOfMaterials).components
    return []


def _settings(path: Path, facts: WheelFacts) -> dict[str, str] | None:
    """Return the recipe's flags, and the hash of each build file, since that is where a project keeps its own flags."""
    try:
        manifest = documents.read(path.with_name(path.name + MANIFEST_SUFFIX), Manifest, MANIFEST_VERSION, ignore)
    except (KbuildError, OSError):
        return None
    if manifest.wheel.sha256 != facts.sha256:
        return None
    settings = {name: sha256[:12] for name, sha256 in manifest.source.files.items() if _BUILD_FILES.fullmatch(name)}
    for table in ("env", "defines", "config_settings"):
        for name, value in getattr(manifest.recipe.build, table).items():
            settings[f"build.{table}.{name}"] = value
    return settings
