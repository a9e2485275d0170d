"""A wheel's CycloneDX bill of materials. It has no time and no serial number, so the wheel stays reproducible."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kbuild.formats import documents
from kbuild.model.lock import CellLock, CondaPackage, PythonPackage
from kbuild.version import __version__

SBOM_FILE = "sboms/kbuild.cdx.json"
# Their code or headers end up in the binaries. The rest of the lock only runs during the build.
_COMPILED_IN = re.compile(r"lib(stdcxx|gcc)-devel_.*|cuda-(cccl|crt-dev|cudart-dev|cudart-static)_.*|tilelang")


def pypi_purl(name: str, version: str = "") -> str:
    return f"pkg:pypi/{canonicalize_name(name)}" + (f"@{quote(version)}" if version else "")


def conda_purl(package: CondaPackage) -> str:
    qualifiers = f"build={quote(package.build)}&channel=conda-forge&subdir={package.subdir}"
    return f"pkg:conda/{package.name}@{quote(package.version)}?{qualifiers}"


def bill_of_materials(
    name: str,
    version: str,
    requires: Iterable[Requirement],
    lock: CellLock | None,
    tools: Mapping[str, str],
    bundled: Mapping[str, str],
) -> bytes:
    """`bundled` has the sha256 of each library that was copied in."""
    components: list[Any] = [
        *(
            {"type": "library", "name": each.name, "purl": pypi_purl(each.name), "description": f"Required as {each}"}
            | {"scope": "optional" if each.marker else "required"}
            for each in requires
        ),
        *(
            {"type": "library", "name": member, "scope": "required", "hashes": _hashes([digest])}
            for member, digest in bundled.items()
        ),
        *(
            _locked(lock)
            if lock
            else ({"type": "application", "name": n, "version": v, "scope": "excluded"} for n, v in tools.items())
        ),
    ]
    components = [{"bom-ref": f"component-{at}", **each} for at, each in enumerate(components)]
    used = [each["bom-ref"] for each in components if each["scope"] != "excluded"]
    own = {"bom-ref": "wheel", "type": "library", "name": name, "version": version, "purl": pypi_purl(name, version)}
    builder = {"type": "application", "name": "kbuild", "version": __version__}
    return documents.encode(
        {
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {"component": own, "tools": {"components": [builder]}},
            "components": components,
            "dependencies": [{"ref": "wheel", "dependsOn": used}],
        }
    )


def _hashes(digests: Iterable[str]) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": digest} for digest in digests]


def _locked(lock: CellLock) -> Iterator[dict[str, Any]]:
    asked = {re.split(r"[^\w.-]", spec)[0] for spec in lock.toolchain.headers}
    python: list[PythonPackage] = [lock.torch.torch, *(lock.requirements.packages if lock.requirements else ())]
    rows = [
        *((each.name, each.version, conda_purl(each), [each.sha256]) for each in lock.toolchain.packages),
        *(
            (each.name, each.version, pypi_purl(each.name, each.version), [w.sha256 for w in each.wheels])
            for each in python
        ),
    ]
    for name, version, purl, digests in rows:
        scope = "required" if name in asked or name == "torch" or _COMPILED_IN.fullmatch(name) else "excluded"
        yield {
            "type": "library",
            "name": name,
            "version": version,
            "purl": purl,
            "scope": scope,
            "hashes": _hashes(digests),
        }
