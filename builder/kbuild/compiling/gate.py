"""The gate runs every check of `verify --strict` on a wheel's final bytes, and records the result in its manifest."""

from pathlib import Path

from msgspec import structs

from kbuild.backends.base import Built
from kbuild.backends.choose import backend_of
from kbuild.checks.verdict import Criteria, check_wheel
from kbuild.compiling.remarks import refuse_warnings, remarks_on
from kbuild.compiling.report import GateError
from kbuild.errors import CannotCheckError, FailedError
from kbuild.model import manifest as parts
from kbuild.model.binaries import fatbins_of, held_archs, summarise, versions_needed
from kbuild.model.events import ignore
from kbuild.model.findings import CODES, CODES_OF_SEVERAL_DISTRIBUTIONS, Allowance, Code, Finding
from kbuild.model.manifest import Artifact, Manifest
from kbuild.model.versions import numbers
from kbuild.model.wheel_facts import WheelFacts
from kbuild.wheel.opening import read_wheels
from kbuild.workspace.fingerprint import this_kbuild
from kbuild.workspace.workspace import Workspace


def gate(workspace: Workspace, built: Built, wheel: Path, criteria: Criteria) -> Manifest:
    """Raises an error unless the wheel may leave the workspace. No option skips this."""
    job = built.job
    nvcc = built.tool_versions.get("nvcc")
    if nvcc and numbers(nvcc)[:2] != numbers(job.cell.cuda):
        raise FailedError(
            f"the build used nvcc {nvcc}, and the wheel would be labelled CUDA {job.cell.cuda}",
            fix="make matrix.cuda agree with the image, or with the compiler that the project chooses",
        )
    refuse_warnings(workspace, built)
    (facts,) = read_wheels([wheel], ignore)
    backend_of(job.recipe).review(workspace, facts)
    report = check_wheel(facts, _for_a_build(criteria), None, ignore)
    if report.verdict == "fail":
        raise GateError(f"{wheel.name} did not pass the gate, so no wheel was written", report.findings)
    if report.verdict == "unknown":
        raise CannotCheckError(
            f"{wheel.name} could not be checked, so no wheel was written",
            fix="leave out of the wheel what cannot be read",
            output="\n".join(report.unknown),
        )
    if advice := job.framework.advice(job.project, facts):
        workspace.warn(advice)
    manifest = workspace.tools.sdk.add_to_manifest(_manifest(workspace, built, facts))
    manifest = structs.replace(
        manifest, checked_with_inputs=criteria != Criteria(strict=True), diagnostics=remarks_on(built, wheel, facts)
    )
    return _record_check_results(manifest, report.findings)


def recheck(manifest: Manifest, wheel: Path) -> Manifest | None:
    """The manifest of a cached wheel, or None if the checks have changed and it must be built again."""
    checks = this_kbuild().checks
    if manifest.kbuild.checks == checks:
        return manifest
    if manifest.checked_with_inputs:  # Only a build has those inputs at hand.
        return None
    (facts,) = read_wheels([wheel], ignore)
    facts = structs.replace(facts, file=manifest.wheel.file)
    report = check_wheel(facts, _for_a_build(Criteria(strict=True)), None, ignore)
    if report.verdict != "pass":
        return None
    manifest = structs.replace(manifest, kbuild=structs.replace(manifest.kbuild, checks=checks))
    return _record_check_results(manifest, report.findings)


def _for_a_build(criteria: Criteria) -> Criteria:
    debugging = Allowance("debug-code", "*", "it may be built for debugging, but it cannot be published")
    return structs.replace(criteria, allowances=(*criteria.allowances, debugging))


def _manifest(workspace: Workspace, built: Built, facts: WheelFacts) -> Manifest:
    assert facts.metadata and facts.tags
    job = built.job
    metadata = facts.metadata
    runner = workspace.tools.runner
    fatbins = fatbins_of(facts.libraries)
    needs = versions_needed(facts.libraries)
    python_tag, abi_tag, platform_tag = facts.tags[0].split("-")
    python = None if abi_tag.startswith(("abi3", "none")) else job.cell.python
    return Manifest(
        schema_version=parts.MANIFEST_VERSION,
        kbuild=this_kbuild(),
        wheel=Artifact(file=facts.file, sha256=facts.sha256, size=facts.size),
        tests=None,
        source=parts.Source(commit=None, dirty=False, digest=job.sources.digest),
        package=parts.Package(
            name=metadata.name, version=metadata.version, imports=built.imports, requires=metadata.requires
        ),
        cell=job.cell,
        python=parts.PythonFacts(tag=python_tag, version=python, requires=metadata.requires_python),
        gpu=parts.GpuFacts(sass=held_archs(fatbins, "sass"), ptx=held_archs(fatbins, "ptx")),
        platform=parts.PlatformFacts(
            tag=platform_tag, cpu=job.cell.cpu, glibc=needs.get("GLIBC"), symbol_versions=needs
        ),
        runner=parts.RunnerFacts(name=runner.name, isolation=runner.isolation, image=job.recipe.build.image),
        checks={},
        findings=(),
        libraries=tuple(summarise(library, fatbins=False) for library in facts.libraries),
        members=facts.members,
        recipe=job.recipe,
        toolchain=parts.ToolchainFacts(tools=built.tool_versions, lock=job.lock),
    )


def _record_check_results(manifest: Manifest, findings: tuple[Finding, ...]) -> Manifest:
    """Mark each check as passed, not applicable or waived. The wheel passed, so any finding is a waived one."""
    applies: dict[Code, bool] = {
        "symbol-version": manifest.platform.tag.startswith("manylinux"),  # A linux_* tag promises nothing.
        "abi3-violation": "-abi3" in manifest.wheel.file,
        "page-size": manifest.platform.cpu == "aarch64",
        "missing-file": bool(manifest.recipe.wheel.required_files),
        "size-cap": manifest.recipe.wheel.max_size is not None,
        # These need a fleet, a manifest or a signature, and the gate has none.
        **dict.fromkeys(("driver-too-old", "manifest-mismatch", "signature-invalid"), False),
        **dict.fromkeys(CODES_OF_SEVERAL_DISTRIBUTIONS, False),
    }
    checks: dict[str, parts.CheckResult] = {}
    for code in CODES:
        checks[code] = "pass" if applies.get(code, True) else "not-applicable"
    for finding in findings:
        checks[finding.code] = "waived"
    return structs.replace(manifest, checks=checks, findings=findings)
