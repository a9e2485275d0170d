"""`kbuild sign` writes signed attestations beside each wheel. It needs no network."""

from pathlib import Path

from msgspec import Struct

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.evidence import Evidence, read_evidence
from kbuild.bundles.rule import gpu_images
from kbuild.checks.verdict import Criteria, check_wheel, require_pass
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.forms import PathLike, Paths
from kbuild.model.receipt import GpuCode
from kbuild.model.wheel_facts import WheelFacts
from kbuild.publishing.attesting import signed_receipts
from kbuild.wheel.opening import for_each_wheel, wheel_paths


class SignReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    attestations: tuple[str, ...]  # Each wheel has one, of its provenance.
    test_results: tuple[str, ...] = ()  # Each receipt that counts has one.


def sign(wheels: Paths, *, key: PathLike, notify: Listener = ignore) -> SignReport:
    """Nothing is signed unless every wheel passes `verify` and matches its manifest."""
    from kbuild.formats.signing import SigningKey

    signing_key = SigningKey(key)
    paths = wheel_paths(wheels)
    bundles = {path: Bundle.open(path, notify) for path in paths}

    def examine(path: Path, facts: WheelFacts) -> tuple[Bundle, Evidence]:
        require_pass(check_wheel(facts, Criteria(), path, notify))
        code = GpuCode.of(gpu_images(facts, bundles[path].manifest))
        return bundles[path], read_evidence(bundles[path], code, "smoke", notify)

    attestations = []
    test_results = []
    for bundle, evidence in for_each_wheel(paths, examine, notify):
        attestations += bundle.add_files(bundle.signed_provenance(signing_key))
        if evidence.failures:
            notify(Notice(f"{bundle.path.name} has failed a suite, so its passes are not signed", warning=True))
        else:
            test_results += bundle.add_files(signed_receipts(evidence.files, evidence.code, signing_key))
    return SignReport(attestations=tuple(attestations), test_results=tuple(test_results))
