"""Packs what a backend built into a wheel, with its labels, requirements, import guard and stamp."""

import re
from pathlib import Path

from packaging.requirements import Requirement

from kbuild.backends.base import Built
from kbuild.compiling import guard
from kbuild.formats import documents
from kbuild.formats.sbom import SBOM_FILE, bill_of_materials
from kbuild.model.forms import parse_size
from kbuild.model.nvidia import RuntimePackage, runtime_package
from kbuild.model.stamp import STAMP_FILE, STAMP_VERSION, Stamp
from kbuild.system.files import sha256_file
from kbuild.version import __version__
from kbuild.wheel.layout import search_path_to
from kbuild.wheel.writer import Content, write_wheel
from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.postlink import binaries_among, set_search_paths
from kbuild.workspace.third_party import used_sources
from kbuild.workspace.workspace import Workspace


def pack(workspace: Workspace, built: Built, wheel: Path) -> None:
    job = built.job
    sdk = workspace.tools.sdk
    requirements = job.framework.requirements(job.project, job.cell)
    if not job.framework.supplies_cuda:
        requirements += _link_to_nvidias_packages(workspace, built)
    files: dict[str, Content] = dict(built.files)
    for package in built.guarded_packages:
        files[f"{package}/{guard.MODULE}.py"] = guard.guard_module(job, sdk)
    files |= _edited_inits(built)
    bundled = {name: sha256_file(built.files[name]) for name in sorted(built.files) if re.match(r"[^/]+\.libs/", name)}
    sources = used_sources(job, workspace.build_folder)
    header = f"Wheel-Version: 1.0\nGenerator: kbuild {__version__}\nRoot-Is-Purelib: false\nTag: {job.tag}\n"
    described = built.dist_info | {
        "METADATA": relabelled(built.dist_info["METADATA"], job.version, requirements),
        "WHEEL": header.encode(),
        SBOM_FILE: bill_of_materials(
            job.project.name, job.version, requirements, job.lock, built.tool_versions, bundled, sources
        ),
        STAMP_FILE: documents.encode(sdk.add_to_stamp(_stamp(built))),
    }
    dist_info = f"{job.stem}.dist-info"
    write_wheel(wheel, files | {f"{dist_info}/{name}": content for name, content in described.items()}, dist_info)


def _edited_inits(built: Built) -> dict[str, bytes]:
    """Each import goes above the earlier ones, so the guard, which is added last, runs first."""
    imports = list(built.first_imports.items())
    if built.job.recipe.wheel.guard:
        imports += [(package, guard.MODULE) for package in built.guarded_packages]
    edited: dict[str, bytes] = {}
    for package, module in imports:
        init = f"{package}/__init__.py"
        edited[init] = guard.guarded_init(edited.get(init) or built.files[init].read_bytes(), init, module)
    return edited


def _link_to_nvidias_packages(workspace: Workspace, built: Built) -> list[Requirement]:
    """Point each binary at the packages that hold the CUDA libraries which it needs, and return those packages."""
    cell = built.job.cell
    binaries = binaries_among(built.files, cell.cpu)
    in_wheel = {name.rpartition("/")[2] for name in binaries}
    required: dict[str, RuntimePackage] = {}
    for member, library in binaries.items():
        found = [runtime_package(name, cell.cuda) for name in library.needed if name not in in_wheel]
        packages = {package.name: package for package in found if package}
        if packages:
            added = [search_path_to(package.folder, member) for package in packages.values()]
            set_search_paths(workspace, built.files[member], list(dict.fromkeys([*library.search_paths, *added])))
            required |= packages
    return [required[name].requirement for name in sorted(required)]


def relabelled(metadata: bytes, version: str, requirements: list[Requirement]) -> bytes:
    """METADATA with another version and other requirements. It is edited as text, so that all else stays as it is."""
    head, _, body = metadata.replace(b"\r\n", b"\n").partition(b"\n\n")
    lines = []
    for field in re.split(rb"\n(?![ \t])", head.rstrip(b"\n")):
        if field.lower().startswith(b"version:"):
            lines.append(f"Version: {version}".encode())
        elif not field.lower().startswith(b"requires-dist:"):
            lines.append(field)
    lines += [f"Requires-Dist: {requirement}".encode() for requirement in requirements]
    return b"\n".join(lines) + b"\n" + (b"\n" + body if body else b"")


def _stamp(built: Built) -> Stamp:
    job = built.job
    limits = job.recipe.wheel
    return Stamp(
        schema_version=STAMP_VERSION,
        source_digest=job.sources.digest,
        build_digest=digest_of(job.recipe.build, job.recipe.tilelang, job.lock),
        families=job.cell.families,
        archs=job.cell.archs,
        source_archs=built.source_archs,
        cuda=job.cell.cuda,
        required_files=limits.required_files,
        max_size=parse_size(limits.max_size) if limits.max_size else None,
        waivers=job.recipe.waivers,
    )
