"""The contents of a wheel: Python packages, built files, guard and metadata."""

import copy
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kbuild.errors import FailedError, UsageError
from kbuild.formats import documents
from kbuild.model.cells import import_name
from kbuild.model.forms import parse_size
from kbuild.model.stamp import STAMP_FILE, STAMP_VERSION, Stamp
from kbuild.stages.build import guard
from kbuild.stages.build.job import Job, digest_of
from kbuild.version import __version__
from kbuild.wheel.writer import Content, write_wheel


def pack(job: Job, sources: Path, built: dict[str, Path], stamp: Stamp, wheel: Path) -> None:
    """`sources` is the copy that was compiled, so that an edit during the build cannot slip in."""
    files: dict[str, Content] = {}
    for package in job.recipe.project.packages:
        name = PurePosixPath(package).name
        own = (source for source in job.sources.files if source.startswith(f"{package}/"))
        files |= {name + source.removeprefix(package): sources / source for source in own}
        files[f"{name}/{guard.MODULE}.py"] = guard.guard_module(job, stamp.cxx11_abi)
        if job.recipe.wheel.guard:
            init = f"{package}/__init__.py"
            files[f"{name}/__init__.py"] = guard.guarded_init((sources / init).read_bytes(), init)
    for name in sorted(files.keys() & built.keys()):
        raise FailedError(
            f"the build installs {name}, and the Python package has that file already",
            fix="delete the one in the package if an earlier build left it, or list it in project.exclude",
        )
    dist_info = f"{import_name(job.project.name)}-{job.cell.version(job.project.version)}.dist-info"
    described = {f"{dist_info}/{name}": content for name, content in _dist_info(job, sources, stamp).items()}
    write_wheel(wheel, {**files, **built, **described}, dist_info)


def stamp_for(job: Job, source_archs: dict[str, tuple[str, ...]], cxx11_abi: bool) -> Stamp:
    cell, wheel = job.cell, job.recipe.wheel
    return Stamp(
        schema_version=STAMP_VERSION,
        source_digest=job.sources.digest,
        build_digest=digest_of(job.recipe.build, job.lock and (job.lock.toolchain.digest, job.lock.torch.torch)),
        families=cell.families,
        archs=cell.archs,
        source_archs=source_archs,
        cuda=cell.cuda,
        torch=cell.torch,
        torch_target=cell.torch_target,
        cxx11_abi=cxx11_abi,
        required_files=wheel.required_files,
        max_size=parse_size(wheel.max_size) if wheel.max_size else None,
        waivers=job.recipe.waivers,
    )


def requirements(job: Job) -> list[Requirement]:
    """The project's, with its own word on torch narrowed to what the binary loads on."""
    torch = Requirement(f"torch{job.cell.torch_specifier}")
    others = []
    for requirement in job.project.metadata.dependencies:
        if canonicalize_name(requirement.name) != "torch" or requirement.marker:
            others.append(requirement)
        elif requirement.url or not requirement.specifier.contains(job.cell.torch, prereleases=True):
            raise UsageError(
                f"the project requires {requirement}, and the recipe builds against torch {job.cell.torch}",
                where=job.project.folder / "pyproject.toml",
                fix="make them agree, or leave torch out of dependencies: kbuild adds the true requirement",
            )
        elif job.cell.torch_target:
            torch.specifier &= requirement.specifier
    return [torch, *others]


def _dist_info(job: Job, sources: Path, stamp: Stamp) -> dict[str, Content]:
    metadata = copy.copy(job.project.metadata)
    metadata.version = Version(job.cell.version(job.project.version))
    metadata.dependencies = requirements(job)
    tag = job.cell.tag(manylinux=job.lock is not None)
    files: dict[str, Content] = {
        "METADATA": bytes(metadata.as_rfc822()),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: kbuild {__version__}\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        STAMP_FILE: documents.encode(stamp),
        **{f"licenses/{path.as_posix()}": sources / path for path in metadata.license_files or ()},
    }
    groups = {**metadata.entrypoints, "console_scripts": metadata.scripts, "gui_scripts": metadata.gui_scripts}
    sections = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in groups.items()
        if entries
    ]
    return files | ({"entry_points.txt": "\n".join(sections).encode()} if sections else {})
