"""Makes a wheel's metadata from build.toml, since such a project has no `[project]` table."""

from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version
from pyproject_metadata import License, StandardMetadata

from kbuild.model.build_toml import PYTHON_DEPENDS, BuildToml
from kbuild.model.versions import numbers

_LICENCE_NAMES = ("LICENSE", "LICENCE", "COPYING", "NOTICE")


def requirements_of(build: BuildToml) -> list[Requirement]:
    names = dict.fromkeys((*build.general.python_depends, *build.general.cuda.python_depends))
    return [torch_requirement(build), *(Requirement(PYTHON_DEPENDS[name]) for name in names)]


def torch_requirement(build: BuildToml) -> Requirement:
    bounds = []
    if build.torch.minver:
        bounds.append(f">={build.torch.minver}")
    if build.torch.maxver:
        *first, last = numbers(build.torch.maxver)
        bounds.append("<" + ".".join(map(str, (*first, last + 1))))  # A highest version of 2.9 admits 2.9.1.
    return Requirement("torch" + ",".join(bounds))


def licence_files(folder: Path) -> list[str]:
    paths = [path for path in folder.iterdir() if path.name.partition(".")[0] in _LICENCE_NAMES]
    return sorted(path.name for path in paths if path.is_file() and not path.is_symlink())


def dist_info_files(build: BuildToml, sources: Path) -> dict[str, bytes]:
    general = build.general
    urls = {"Upstream": general.upstream, "Source": general.source}
    metadata = StandardMetadata(
        name=general.name,
        version=Version(str(general.version)),
        license=License(general.license, None) if general.license else None,
        urls={label: url for label, url in urls.items() if url},
    )
    licences = {f"licenses/{name}": (sources / name).read_bytes() for name in licence_files(sources)}
    return {"METADATA": bytes(metadata.as_rfc822()), **licences}
