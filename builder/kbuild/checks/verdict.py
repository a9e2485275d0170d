"""Runs every check on one wheel, and gives the verdict."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from kbuild.binary.demangle import demangle
from kbuild.checks import conflicts, contents, gpu_code, linking, loading, platform, python_abi, torch_abi
from kbuild.checks.fleet import judge
from kbuild.checks.policy import split_platform
from kbuild.checks.reasons import Reason
from kbuild.checks.site import Site
from kbuild.checks.subject import Subject
from kbuild.errors import CannotCheckError, FailedError
from kbuild.formats import documents
from kbuild.model.events import Listener
from kbuild.model.findings import CODES, Allowance, Code, Finding, Verdict, finding, verdict_of, waive
from kbuild.model.fleet import Fit, Fleet, Status
from kbuild.model.forms import Paths, as_list
from kbuild.model.gpus import Gpu
from kbuild.model.manifest import MANIFEST_SUFFIX, MANIFEST_VERSION, ManifestHashes
from kbuild.model.store import ATTESTATION_SUFFIX
from kbuild.model.torch import CudaSymbols, TorchSymbols
from kbuild.model.wheel_facts import WheelFacts
from kbuild.system.files import sha256_file
from kbuild.wheel.opening import beside

if TYPE_CHECKING:
    from kbuild.formats.signing import TrustedKeys

Check = Callable[[Subject], Iterator[Finding]]

# These checks predict a failure where the wheel is installed, so they run on an environment's distributions too.
_OF_LOADING: tuple[Check, ...] = (
    contents.check_record,
    loading.check_damage,
    linking.check_needed_libraries,
    linking.check_libraries_are_reached,
    linking.check_undefined_symbols,
    linking.check_underlinking,
    linking.check_cuda_symbols,
    linking.check_module_init,
    torch_abi.check_against_target,
    torch_abi.check_built_for_this_torch,
    gpu_code.check_cuda_major,
    conflicts.check_shared_paths,
    conflicts.check_one_cuda_major,
    contents.check_format,
)
# These hold a wheel to what it promises of every machine. An environment has to run only on the fleet's.
_OF_PROMISES: tuple[Check, ...] = (
    contents.check_metadata,
    contents.check_entry_points,
    contents.check_programs,
    contents.check_recipe_limits,
    platform.check_tags,
    platform.check_symbol_versions,
    python_abi.check_abi3,
    python_abi.check_module_tags,
    loading.check_exec_stack,
    loading.check_page_size,
    loading.check_search_paths,
    loading.check_bundled_runtime,
    loading.check_cuda_libraries,
    torch_abi.check_torch_is_expected,
    torch_abi.check_abi_claims,
    torch_abi.check_pin,
    gpu_code.check_missing_sm,
    gpu_code.check_partial_sm,
    gpu_code.check_debug_code,
)
CHECKS = (*_OF_LOADING, *_OF_PROMISES)
# These errors stop a wheel on every machine that loads the file. In an environment, all errors do.
_STOP_ANYWHERE: tuple[Code, ...] = ("undefined-symbol", "module-init", "wheel-format", "path-conflict")
_UNUSED = "no machine of the fleet loads this file"
_MANGLED = re.compile(r"(?<!\S)_Z[\w$.]+(?!\S)")


class WheelReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    file: str
    sha256: str
    verdict: Verdict
    findings: tuple[Finding, ...]
    unknown: tuple[str, ...]  # Each entry says what could not be checked.
    manifest: bool  # This is true if a manifest lay beside the wheel.
    declared_gaps: dict[str, tuple[str, ...]]  # The project compiles these sources for some SMs only.
    fleet: dict[str, Status] | None = None
    fleet_details: dict[str, Fit] | None = None
    project: str = ""
    environment: str = ""  # This is the target that the distribution belongs to, unless it was given as a wheel.
    unseen: tuple[str, ...] = ()  # It relies on these libraries and packages, which were not at hand to check.


class Criteria(Struct, frozen=True, kw_only=True):
    """What a wheel is checked against, besides its own claims."""

    sms: tuple[Gpu, ...] = ()
    fleet: Fleet | None = None
    torch: TorchSymbols | None = None
    cuda: CudaSymbols | None = None
    allowances: tuple[Allowance, ...] = ()
    strict: bool = False
    trusted: "TrustedKeys | None" = None
    site: Site | None = None


def check_wheel(facts: WheelFacts, criteria: Criteria, path: Path | None, notify: Listener) -> WheelReport:
    """Check a wheel's facts. If `path` is given, also check the manifest and the attestations beside it."""
    machines = criteria.fleet.machines if criteria.fleet else {}
    site = criteria.site or Site()
    torch = criteria.torch or site.torch
    cuda = criteria.cuda or (torch.cuda if torch else None)
    subject = Subject(facts, criteria.sms, machines, torch, cuda, site)
    findings = list(contents.archive_findings(facts))
    unknown = _unread_parts(subject)
    has_manifest = path is not None and Path(f"{path}{MANIFEST_SUFFIX}").is_file()
    if has_manifest:
        try:
            findings += _manifest_findings(facts, Path(f"{path}{MANIFEST_SUFFIX}"), notify)
        except CannotCheckError as error:
            unknown.append(f"the manifest: {error.message} ({error.fix})")
        except OSError as error:
            unknown.append(f"{error.filename}: {error.strerror}")
    if criteria.trusted and path:
        findings += _signature_findings(facts, path, criteria.trusted)
    if facts.opened:
        checks = _OF_LOADING if site.is_environment else CHECKS
        findings += [found for check in checks for found in check(subject)]
    judgement = judge(subject, list(_faults(findings, site)), criteria.allowances)
    fits = judgement.fits
    unknown += [f"{name}: {why}" for name, fit in fits.items() if fit.status == "unknown" for why in fit.reasons]
    if site.is_environment:
        findings = [found for found in findings if found.member not in judgement.unused]
    findings = _waived_and_sorted(_demangled(findings) + judgement.findings, facts, criteria, judgement.unused)
    failed = any(found.fails(criteria.strict) for found in findings)
    statuses = {name: fit.status for name, fit in fits.items()}
    return WheelReport(
        file=facts.file,
        sha256=facts.sha256,
        verdict=verdict_of(failed=failed or "fails" in statuses.values(), unknown=bool(unknown)),
        findings=tuple(findings),
        unknown=tuple(unknown),
        manifest=has_manifest,
        declared_gaps=dict(facts.stamp.source_archs) if facts.stamp else {},
        fleet=statuses or None,
        fleet_details=fits or None,
        project=subject.project,
        unseen=tuple(sorted({name for outcome in subject.outcomes.values() for name in outcome.unseen})),
    )


def _faults(findings: list[Finding], site: Site) -> Iterator[Reason]:
    for found in findings:
        code = next(code for code in CODES if code == found.code)
        if found.severity == "error" and (site.is_environment or code in _STOP_ANYWHERE):
            text = found.message
            if found.member and not text.startswith("it "):
                text = f"{found.member}: {text}"
            yield Reason("fails", code, text, code, found.member)


def _unread_parts(subject: Subject) -> list[str]:
    parts = list(subject.facts.unreadable)
    parts += [f"{library.member}: {why}" for library in subject.facts.libraries for why in library.unreadable]
    if not subject.facts.installed_in and (
        foreign := [name for name in subject.platforms if name != "any" and not split_platform(name)]
    ):
        parts.append(f"only Linux binaries are read, and the wheel is for {foreign[0]}")
    return parts


def _manifest_findings(facts: WheelFacts, path: Path, notify: Listener) -> list[Finding]:
    try:
        manifest = documents.read(path, ManifestHashes, MANIFEST_VERSION, notify)
    except FailedError as error:
        return [finding("manifest-mismatch", None, f"the manifest cannot be read: {error.message}", error.fix)]
    others = [path.with_name(artifact.file) for artifact in (manifest.tests, manifest.symbols) if artifact]
    hashes = {other.name: sha256_file(other) for other in others if other.is_file()}
    return list(contents.manifest_findings(facts, manifest, hashes))


def _signature_findings(facts: WheelFacts, path: Path, trusted: "TrustedKeys") -> Iterator[Finding]:
    attestations = map(documents.read_bytes, beside(path, ATTESTATION_SUFFIX))
    if objection := trusted.objection(attestations, facts.file, facts.sha256):
        fix = "do not use it until you know why. Its attestation must lie beside it: `kbuild sign` writes one."
        yield finding("signature-invalid", None, objection, fix)


def _demangled(findings: list[Finding]) -> list[Finding]:
    """Demangle the C++ names in all findings at once, because the demangler is a process."""
    mangled = sorted({name for found in findings for item in found.items for name in _MANGLED.findall(item)})
    readable = dict(zip(mangled, demangle(mangled), strict=True))

    def spell(match: re.Match[str]) -> str:
        name = readable[match[0]]
        # A name in the middle of an item only labels a fatbin, so it may be shortened.
        return f"{name[:97]}..." if match.start() > 0 and len(name) > 100 else name

    return [structs.replace(old, items=tuple(_MANGLED.sub(spell, item) for item in old.items)) for old in findings]


def _waived_and_sorted(
    findings: list[Finding], facts: WheelFacts, criteria: Criteria, unused: set[str]
) -> list[Finding]:
    waivers = facts.stamp.waivers if facts.stamp else ()
    allowances = [*(Allowance(waiver.code, waiver.member, waiver.reason) for waiver in waivers), *criteria.allowances]
    waived = []
    for found in dict.fromkeys(findings):
        # A file that was changed or damaged is a fault of the archive, whoever loads it.
        is_unused = found.member in unused and found.code not in ("archive-invalid", "record-mismatch")
        waived.append(structs.replace(found, waiver=_UNUSED) if is_unused else waive(found, allowances))
    return sorted(waived, key=lambda found: CODES.index(found.code))


def require_pass(report: WheelReport) -> None:
    """Raise unless the wheel passed. Commands call this before they hand a wheel on."""
    fix = f"`kbuild verify {report.file}` says more"
    if report.verdict == "fail":
        causes = [f"{found.code}: {found.message}" for found in report.findings if found.fails(strict=False)]
        causes += [why for fit in (report.fleet_details or {}).values() if fit.status == "fails" for why in fit.reasons]
        raise FailedError(f"{report.file} does not pass verify", fix=fix, output="\n".join(causes))
    if report.verdict == "unknown":
        raise CannotCheckError(f"{report.file} cannot be verified", fix=fix, output="\n".join(report.unknown))


def trusted_keys(trust: Paths) -> "TrustedKeys | None":
    paths = as_list(trust)
    if not paths:
        return None
    from kbuild.formats.signing import TrustedKeys

    return TrustedKeys(paths)
