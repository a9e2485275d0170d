"""How a wheel was built, as an in-toto statement with SLSA v1 provenance."""

from typing import Any

import msgspec

from kbuild.formats import documents
from kbuild.formats.sbom import conda_purl, pypi_purl
from kbuild.model.manifest import Manifest

PROVENANCE_SUFFIX = ".provenance.json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"


def statement(manifest: Manifest) -> bytes:
    """From the manifest alone, so the same build always gives the same text."""
    source, lock = manifest.source, manifest.toolchain.lock
    commit = {"gitCommit": source.commit} if source.commit and not source.dirty else {}
    inputs: list[dict[str, Any]] = [{"name": "sources", "digest": {"sha256": source.digest, **commit}}]
    if lock:
        packages = (*lock.toolchain.packages, *lock.toolchain.baseline)
        inputs += [{"uri": conda_purl(each), "name": each.file, "digest": {"sha256": each.sha256}} for each in packages]
        inputs += [
            {"uri": pypi_purl(each.name, each.version), "name": wheel.file, "digest": {"sha256": wheel.sha256}}
            for each in (lock.torch.torch, *(lock.requirements.packages if lock.requirements else ()))
            for wheel in each.wheels
        ]
    others = filter(None, (manifest.tests, manifest.symbols))
    return documents.encode(
        {
            "_type": STATEMENT_TYPE,
            "subject": [{"name": manifest.wheel.file, "digest": {"sha256": manifest.wheel.sha256}}],
            "predicateType": PREDICATE_TYPE,
            "predicate": {
                "buildDefinition": {
                    "buildType": "urn:kbuild:build:v1",
                    "externalParameters": {"recipe": manifest.recipe, "cell": manifest.cell},
                    "internalParameters": {"runner": manifest.runner, "tools": manifest.toolchain.tools},
                    "resolvedDependencies": inputs,
                },
                "runDetails": {
                    "builder": {
                        "id": f"urn:kbuild:isolation:{manifest.runner.isolation}",
                        "version": {"kbuild": manifest.kbuild.version},
                    },
                    "byproducts": [{"name": each.file, "digest": {"sha256": each.sha256}} for each in others],
                },
            },
        }
    )


class _Subject(msgspec.Struct):
    name: str
    digest: dict[str, str]


class _Statement(msgspec.Struct, rename={"kind": "_type", "predicate_type": "predicateType"}):
    kind: str
    predicate_type: str
    subject: list[_Subject]


def speaks_of(payload: bytes, file: str, sha256: str) -> bool:
    """The name counts too, or one signed variant could be passed off as another."""
    try:
        found = msgspec.json.decode(payload, type=_Statement)
    except (msgspec.DecodeError, RecursionError):
        return False
    named = any((each.name, each.digest.get("sha256")) == (file, sha256) for each in found.subject)
    return named and (found.kind, found.predicate_type) == (STATEMENT_TYPE, PREDICATE_TYPE)
