"""The one rule for which receipts count and whether a bundle may be published. `publish` and `release` share it."""

import zipfile
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from msgspec import Struct, structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kbuild.bundles.bundle import TRAVEL, Bundle
from kbuild.checks.verdict import Criteria, WheelReport, check_wheel, require_pass
from kbuild.errors import FailedError
from kbuild.model.binaries import Image, versions_needed
from kbuild.model.cells import Cell
from kbuild.model.events import Listener, Notice
from kbuild.model.manifest import Manifest, Source
from kbuild.model.receipt import RECEIPT_SUFFIX, GpuCode, Receipt
from kbuild.model.store import METADATA_SUFFIX, Entry, Needs
from kbuild.model.torch import is_torch
from kbuild.model.wheel_facts import WheelFacts
from kbuild.system.files import sha256_bytes

GPU_SUITES = ("smoke", "bounded", "full")  # Each suite includes the ones before it.


class Evidence(Struct, frozen=True):
    """What the receipts of a bundle show."""

    code: GpuCode
    failures: dict[Path, Receipt] = {}
    passes: dict[str, Receipt] = {}  # The key is the architecture that was tested.
    files: dict[str, bytes] = {}  # Every pass that counts, under its name in a store.

    def failures_of(self, arch: str) -> list[Receipt]:
        """A failure on a machine that loads none of the wheel's GPU code counts against every architecture."""
        return [failed for failed in self.failures.values() if self.code.loaded_by(failed.capability) in (arch, None)]


def tested_architecture(receipt: Receipt, code: GpuCode, minimum_suite: str = "smoke") -> str | None:
    """Return the architecture for which a receipt of the wheel counts as a pass, if it counts for any."""
    suites = GPU_SUITES[GPU_SUITES.index(minimum_suite) :]
    if receipt.verdict == "pass" and receipt.qualifies and receipt.counts.passed > 0 and receipt.suite in suites:
        return code.loaded_by(receipt.capability)
    return None


def read_evidence(bundle: Bundle, code: GpuCode, minimum_suite: str, notify: Listener) -> Evidence:
    """Sort the receipts. A failure stands even if the tests changed since, so that editing them cannot hide it."""
    evidence = Evidence(code)
    wheel = bundle.manifest.wheel
    tests = bundle.manifest.tests
    for path, data, receipt in bundle.receipts(notify):
        gpu = receipt.capability
        arch = tested_architecture(receipt, code, minimum_suite)
        if (receipt.wheel.file, receipt.wheel.sha256) != (wheel.file, wheel.sha256):
            notify(Notice(f"{path.name} is for other bytes, so it does not count", warning=True))
        elif receipt.verdict != "pass":
            evidence.failures[path] = receipt
        elif tests is None or receipt.tests_sha256 != tests.sha256:
            notify(Notice(f"{path.name} was made with other tests, so it does not count", warning=True))
        elif gpu and arch:
            evidence.passes.setdefault(arch, receipt)
            evidence.files[f"{wheel.file}.{receipt.suite}.sm{gpu[0]}{gpu[1]}{RECEIPT_SUFFIX}"] = data
    return evidence


def gpu_images(facts: WheelFacts, manifest: Manifest) -> list[Image]:
    """List the wheel's distinct SASS images, and its PTX for the architectures that the cell keeps as PTX."""
    images = set()
    for library in facts.libraries if manifest.cell.archs else ():
        for fatbin in library.fatbins:
            for image in fatbin.images:
                offered = image.kind == "sass" or (image.kind == "ptx" and image.arch in manifest.cell.ptx)
                if offered and not fatbin.empty:
                    images.add(structs.replace(image, size=0))
    return sorted(images, key=repr)


def suite_failed(receipt: Receipt, where: object, output: str = "") -> FailedError:
    machine = receipt.gpu.name if receipt.gpu else "a machine with no GPU"
    message = f"{receipt.wheel.file} failed its {receipt.suite} suite on {machine}"
    fix = "fix the cause, or run that suite again if the machine was at fault. --untested does not waive a failure"
    return FailedError(message, where=where, fix=fix, output=output or "\n".join(receipt.problems))


def require_clean(source: Source, subject: str) -> None:
    if source.dirty:
        state = "a checkout that has no commit, or that git could not read (see safe.directory)"
        if source.commit:
            state = f"changes that commit {source.commit[:12]} does not have"
        fix = "commit them with the recipe and the lock, and build again. Receipts stay valid if the bytes are the same"
        raise FailedError(f"{subject} comes from {state}", fix=fix)


def refuse_debug_code(report: WheelReport) -> None:
    """This is the one warning that gets past a build's gate without a waiver."""
    for found in report.findings:
        if found.code == "debug-code" and found.waiver is None:
            fix = 'build it without -G, or give the recipe a waiver with code = "debug-code"'
            raise FailedError(
                f"{report.file} holds GPU code that was built with -G", fix=fix, output="\n".join(found.items)
            )


def require_tested(entries: Iterable[Entry]) -> None:
    """Refuse GPU code that has neither a passing receipt nor a reason for having none."""
    untested = [entry for entry in entries if entry.untested and not entry.untested_reason]
    if untested:
        raise FailedError(
            "GPU code has no passing receipt, so nothing was published",
            fix="run `kbuild test WHEEL` on such a GPU and copy the receipt here, or give --untested REASON",
            output="\n".join(f"{entry.file}: {', '.join(entry.untested)}" for entry in untested),
        )


class Candidate(Struct, frozen=True):
    """A bundle that has been examined, with its entry for a store's catalog."""

    bundle: Bundle
    name: str
    entry: Entry
    metadata: bytes
    receipts: dict[str, bytes]


def examine(bundle: Bundle, facts: WheelFacts, minimum_suite: str, untested_reason: str, notify: Listener) -> Candidate:
    """Apply all of the rule except `require_tested`, which also counts the receipts that a store already has."""
    manifest = bundle.manifest
    report = check_wheel(facts, Criteria(), bundle.path, notify)
    require_pass(report)
    refuse_debug_code(report)
    assert facts.metadata
    version = _checked_base_version(bundle, facts, Version(facts.metadata.version))
    require_clean(manifest.source, facts.file)
    for artifact in filter(None, (manifest.tests, manifest.symbols)):
        bundle.file(artifact)
    images = gpu_images(facts, manifest)
    code = GpuCode.of(images)
    evidence = read_evidence(bundle, code, minimum_suite, notify)
    if evidence.failures:
        path = min(evidence.failures)
        raise suite_failed(evidence.failures[path], path)
    gpus = {arch: receipt.gpu for arch, receipt in evidence.passes.items() if receipt.gpu}
    metadata = _read_metadata(bundle, facts)
    entry = Entry(
        file=facts.file,
        sha256=facts.sha256,
        size=facts.size,
        version=version,
        variant=manifest.cell.variant,
        families=manifest.cell.families,
        needs=_needs(facts, manifest.cell, images),
        tested=dict.fromkeys(code.archs, "") | {arch: gpu.name or gpu.capability for arch, gpu in gpus.items()},
        untested_reason=untested_reason,
        commit=manifest.source.commit,
        published_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        files={facts.file + METADATA_SUFFIX: sha256_bytes(metadata)},
    )
    return Candidate(bundle, canonicalize_name(facts.metadata.name), entry, metadata, evidence.files)


def _checked_base_version(bundle: Bundle, facts: WheelFacts, version: Version) -> str:
    """Check that the wheel is of the manifest's cell, and return its version without that cell's label."""
    cell = bundle.manifest.cell
    label = Version(f"0+{cell.local_version}").local or ""
    stamped = facts.stamp and (facts.stamp.source_digest, facts.stamp.archs, facts.stamp.cuda, facts.stamp.torch)
    expected = (bundle.manifest.source.digest, cell.archs, cell.cuda, cell.torch)
    if stamped != expected or not (version.local or "").endswith(label):
        message = f"{facts.file} and its manifest describe different builds"
        raise FailedError(message, fix=f"{TRAVEL}, all from one build")
    return str(version)[: -len(label) - 1]


def _needs(facts: WheelFacts, cell: Cell, images: list[Image]) -> Needs:
    assert facts.metadata
    requirements = map(Requirement, facts.metadata.requires)
    pins = [str(required.specifier) for required in requirements if is_torch(required) and not required.marker]
    return Needs(
        python=facts.metadata.requires_python,
        torch=",".join(filter(None, pins)) if cell.torch else "",
        cuda=cell.cuda,
        glibc=versions_needed(facts.libraries).get("GLIBC"),
        # A bundled library may hold code for more GPUs, but that does not make the wheel's own kernels run there.
        code=tuple(image for image in images if image.kind == "ptx" or image.arch in cell.archs),
    )


def _read_metadata(bundle: Bundle, facts: WheelFacts) -> bytes:
    name = f"{facts.dist_infos[0]}/METADATA"
    with zipfile.ZipFile(bundle.path) as archive:
        data = archive.read(name)
    if (name, sha256_bytes(data)) not in ((member.path, member.sha256) for member in facts.members):
        raise FailedError(f"{facts.file} changed while it was checked", fix="publish it again")
    return data
