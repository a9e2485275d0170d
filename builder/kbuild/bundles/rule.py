"""The one rule for whether a bundle may be published. `publish` and `release` share it."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone

from msgspec import UNSET, Struct, structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kbuild.bundles.bundle import TRAVEL, Bundle
from kbuild.bundles.evidence import Evidence, read_evidence, suite_failed
from kbuild.checks.fleet import judge
from kbuild.checks.subject import Subject
from kbuild.checks.verdict import Criteria, WheelReport, check_wheel, require_pass
from kbuild.errors import FailedError
from kbuild.model.arch import arch_name, parse_gpu
from kbuild.model.binaries import Image, versions_needed
from kbuild.model.cells import Cell
from kbuild.model.events import Listener
from kbuild.model.fleet import Fit, Machine
from kbuild.model.manifest import Manifest, Source
from kbuild.model.receipt import FailedRun, GpuCode, merged_failures
from kbuild.model.store import METADATA_SUFFIX, Entry, Needs, merged
from kbuild.model.torch import is_torch
from kbuild.model.wheel_facts import WheelFacts
from kbuild.system.files import sha256_bytes

OUTSIDE_FLEET = "no machine of the fleet loads this code"


class Policy(Struct, frozen=True, kw_only=True):
    """What a team asks of its wheels' receipts, and what it excuses."""

    minimum_suite: str = "smoke"
    untested_reason: str = ""
    failure_waiver: str = ""
    machines: dict[str, Machine] = {}  # If there are any, only the code that they load needs receipts.


def outside_fleet(code: GpuCode, machines: dict[str, Machine], fits: dict[str, Fit]) -> frozenset[str]:
    """Return the architectures that no machine loads. A machine that could not be judged may load any."""
    if not machines or any(fit.status == "unknown" for fit in fits.values()):
        return frozenset()
    users = [machine for name, machine in machines.items() if fits[name].status != "fails"]
    return frozenset(code.archs).difference(code.loaded_by(parse_gpu(machine.gpu)) for machine in users)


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


class Candidate(Struct, frozen=True):
    """A bundle that has been examined, with its entry for a store's catalog."""

    bundle: Bundle
    name: str
    entry: Entry
    metadata: bytes
    evidence: Evidence
    receipts: dict[str, bytes]  # These go into a store: the passes that count, and the failures.
    excused: frozenset[str]  # These architectures need no passing receipt.


def examine(bundle: Bundle, facts: WheelFacts, policy: Policy, notify: Listener) -> Candidate:
    """Apply all of the rule except `require_qualified`, which also counts what a store knows of the wheel."""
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
    evidence = read_evidence(bundle, code, policy.minimum_suite, notify)
    unused = outside_fleet(code, policy.machines, judge(Subject(facts, machines=policy.machines)).fits)
    excuses = _excuses(evidence, unused, policy)
    is_excused = set(code.archs) <= {*excuses, *evidence.passes}
    gpus = {arch: receipt.gpu for arch, receipt in evidence.passes.items() if receipt.gpu}
    failures = tuple(
        structs.replace(FailedRun.of(run.receipt), waiver=policy.failure_waiver) for run in evidence.failures
    )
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
        untested_reason=_one_reason(excuses) if is_excused else "",
        commit=manifest.source.commit,
        published_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        files={facts.file + METADATA_SUFFIX: sha256_bytes(metadata)},
        failures=failures or UNSET,
    )
    receipts = evidence.files | {run.lasting_name: run.data for run in evidence.failures}
    name = canonicalize_name(facts.metadata.name)
    return Candidate(bundle, name, entry, metadata, evidence, receipts, frozenset(excuses))


def excuse_for(arch: str, evidence: Evidence, unused: frozenset[str], policy: Policy) -> str:
    """Say why an architecture may be published with no passing receipt, if it may."""
    if policy.failure_waiver and any(receipt.gpu for receipt in evidence.failures_of(arch)):
        return "its failure was waived"
    return policy.untested_reason or (OUTSIDE_FLEET if arch in unused else "")


def _excuses(evidence: Evidence, unused: frozenset[str], policy: Policy) -> dict[str, str]:
    lacking = [arch for arch in evidence.code.archs if arch not in evidence.passes]
    return {arch: excuse for arch in lacking if (excuse := excuse_for(arch, evidence, unused, policy))}


def _one_reason(excuses: dict[str, str]) -> str:
    """A catalog has one reason for all of a wheel's untested code."""
    if len(set(excuses.values())) == 1:
        return next(iter(excuses.values()))
    return "; ".join(f"{arch_name(arch)}: {excuse}" for arch, excuse in excuses.items())


def with_stored_failures(candidate: Candidate, stored: Iterable[FailedRun], waiver: str) -> Candidate:
    """Add the failures that a store has for the same bytes, and apply the bundle's passes and the waiver to them."""
    failures = []
    receipts = dict(candidate.receipts)
    for failure in merged_failures([*stored, *(candidate.entry.failures or ())]):
        later = next((run for run in candidate.evidence.passed if failure.is_cleared_by(run.receipt)), None)
        if later and not failure.passed_at:
            failure = structs.replace(failure, passed_at=later.receipt.finished_at)
            receipts[later.lasting_name] = later.data
        failures.append(structs.replace(failure, waiver=waiver) if failure.stands else failure)
    entry = structs.replace(candidate.entry, failures=tuple(failures) or UNSET)
    return structs.replace(candidate, entry=entry, receipts=receipts)


def require_qualified(candidates: Sequence[Candidate], stored: Mapping[str, Entry]) -> None:
    """Refuse a failure that stands, and GPU code with neither a pass nor an excuse. `stored` receipts count too."""
    lacking = []
    for candidate in candidates:
        entry = merged(stored.get(candidate.entry.file), candidate.entry)
        for failure in entry.standing_failures:
            runs = [run for run in candidate.evidence.failures if FailedRun.of(run.receipt) == failure]
            raise suite_failed(entry.file, failure, runs[0].path if runs else "the store's catalog")
        archs = [arch_name(arch) for arch, gpu in entry.tested.items() if not gpu and arch not in candidate.excused]
        if archs and not entry.untested_reason:
            lacking.append(f"{entry.file}: {', '.join(archs)}")
            for arch, tools in candidate.evidence.unsanitized.items():
                lacking.append(
                    f"  {arch_name(arch)} has passed, but the recipe also requires --sanitize {' and '.join(tools)}"
                )
    if lacking:
        raise FailedError(
            "GPU code has no passing receipt, so nothing was published",
            fix="run `kbuild test WHEEL` on such a GPU and copy the receipt here. If your machines have none,"
            " name them with --fleet FILE. Otherwise give --untested REASON",
            output="\n".join(lacking),
        )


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
