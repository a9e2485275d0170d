"""Compares two wheels."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kbuild.checks.coverage import built_with
from kbuild.checks.fleet import python_reasons
from kbuild.checks.kernel_changes import kernel_changes
from kbuild.checks.policy import split_platform, strictest_policy
from kbuild.checks.subject import Subject
from kbuild.errors import CannotCheckError, FailedError
from kbuild.model import gpus
from kbuild.model.arch import capability_of, sass_runs_on
from kbuild.model.binaries import Library, fatbins_of, targets, versions_needed
from kbuild.model.changes import Change as Change
from kbuild.model.events import Listener
from kbuild.model.findings import some
from kbuild.model.forms import format_size
from kbuild.model.symbols import MODULE_TAG
from kbuild.model.versions import admits, numbers, padded
from kbuild.model.wheel_facts import WheelFacts
from kbuild.wheel.inspection import describe, target_order
from kbuild.wheel.kernels import read_kernels
from kbuild.wheel.opening import read_wheels
from kbuild.wheel.origin import Origin, read_origin

_NOTABLE_GROWTH = 1.05


class Side(Struct, frozen=True, kw_only=True):
    file: str
    sha256: str
    size: int


class DiffReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    old: Side
    new: Side
    lost: bool
    changes: tuple[Change, ...]
    unknown: tuple[str, ...]


def compare(old_path: Path, new_path: Path, notify: Listener) -> DiffReport:
    old, new = read_wheels([old_path, new_path], notify)
    for facts in (old, new):
        if facts.archive_problems:
            raise FailedError(f"{facts.file} is damaged: {facts.archive_problems[0].text}", fix="copy it again")
        if not facts.opened:
            raise CannotCheckError(f"{facts.file} cannot be read: {facts.unreadable[0]}", fix="split the wheel")
    changes = []
    for part in (_gpu_changes, _member_changes, _floor_changes, _lost_machines, _size_changes):
        changes += [structs.replace(change, regression="loss") if change.loss else change for change in part(old, new)]
    old_kernels = read_kernels(old_path, old)
    new_kernels = read_kernels(new_path, new)
    changes += _build_changes(read_origin(old_path, old, old_kernels), read_origin(new_path, new, new_kernels))
    unknown = []
    for facts, kernels in ((old, old_kernels), (new, new_kernels)):
        unknown += [f"{facts.file}: {why}" for why in (*describe(facts).problems, *kernels.unreadable)]
    if not new_kernels.unreadable:  # Otherwise the kernels that were not read would seem to have disappeared.
        changes += kernel_changes(old_kernels.kernels, new_kernels.kernels)
    return DiffReport(
        old=Side(file=old.file, sha256=old.sha256, size=old.size),
        new=Side(file=new.file, sha256=new.sha256, size=new.size),
        lost=any(change.loss for change in changes),
        changes=tuple(sorted(changes, key=lambda change: (not change.loss, not change.regression))),
        unknown=tuple(unknown),
    )


def _build_changes(old: Origin, new: Origin) -> Iterator[Change]:
    for name, was in old.tools.items():
        if new.tools.get(name, was) != was:
            yield Change("build", "changed", name, was, new.tools[name])
    if old.settings is not None and new.settings is not None:
        for name in sorted(old.settings | new.settings):
            if old.settings.get(name) != new.settings.get(name):
                yield Change("build", "changed", name, old.settings.get(name), new.settings.get(name))


def _stable_name(member: str) -> str:
    """Drop the parts of a member's name that change in every release: version, Python tag and auditwheel's hash."""
    member = re.sub(r"^[^/]*\.(dist-info|data)/", r"*.\1/", member)
    member = MODULE_TAG.sub("", member)
    return re.sub(r"([.-][0-9a-f]{8})+(\.[\d.]*so)[\d.]*$", r"\2", member)


def _targets(libraries: Sequence[Library]) -> set[str]:
    return set(targets(fatbins_of(libraries)))


def _is_superseded(target: str, held: set[str]) -> bool:
    """Losing sm_90 is no loss if sm_90a is held, because that serves the same GPUs at least as well."""
    arch = target.removeprefix("sm_")
    if not target.startswith("sm_") or not arch.isdigit():
        return False
    served = [gpu for gpu in gpus.NVIDIA_NAMES.values() if sass_runs_on(arch, gpu)] or [capability_of(arch)]
    return any(target + suffix in held and all(sass_runs_on(arch + suffix, gpu) for gpu in served) for suffix in "af")


def _gpu_changes(old: WheelFacts, new: WheelFacts) -> Iterator[Change]:
    before = _targets(old.libraries)
    after = _targets(new.libraries)
    for target in sorted(before - after, key=target_order):
        yield Change("sm", "lost", target, loss=not _is_superseded(target, after))
    for target in sorted(after - before, key=target_order):
        yield Change("sm", "gained", target)
    # One library, or one source, can lose an SM that another still has.
    successors = {_stable_name(library.member): library for library in new.libraries}
    for library in old.libraries:
        if successor := successors.get(_stable_name(library.member)):
            kept = _targets([successor])
            for target in sorted((_targets([library]) - kept) & after, key=target_order):
                yield Change("sm", "lost", f"{target} in {successor.member}", loss=not _is_superseded(target, kept))
            yield from _lost_by_sources(library, successor, kept)


def _lost_by_sources(old: Library, new: Library, kept: set[str]) -> Iterator[Change]:
    before = _targets_by_source(old)
    after = _targets_by_source(new)
    for name in sorted(before.keys() & after.keys()):
        lost = [target for target in (before[name] - after[name]) & kept if not _is_superseded(target, after[name])]
        if lost:
            listed = ", ".join(sorted(lost, key=target_order))
            yield Change("sm", "lost", f"{listed} in {name} of {new.member}", loss=True)


def _targets_by_source(library: Library) -> dict[str, set[str]]:
    return {name: set(targets([fatbin])) for fatbin in library.fatbins if (name := fatbin.source or fatbin.kernel)}


def _installs_on(facts: WheelFacts) -> dict[str, list[str]]:
    """Try each CPU, Python and torch release, because tags and version ranges can narrow in many ways."""
    subject = Subject(facts)
    platforms = [split_platform(platform) or ("", platform) for platform in subject.platforms]
    cpus = {cpu for _, cpu in platforms}
    is_portable = "any" in cpus or any(name.startswith("manylinux") for name, _ in platforms)
    torch = subject.torch_specifier() or SpecifierSet()
    return {
        "CPU": [cpu for cpu in ("x86_64", "aarch64") if {cpu, "any"} & cpus],
        "tag": ["manylinux"] if is_portable else [],
        "Python": [f"3.{minor}" for minor in range(6, 20) if not any(python_reasons(subject, f"3.{minor}"))],
        "torch": [f"2.{minor}" for minor in range(30) if admits(torch, f"2.{minor}")],
    }


def _lost_machines(old: WheelFacts, new: WheelFacts) -> Iterator[Change]:
    after = _installs_on(new)
    for name, values in _installs_on(old).items():
        if lost := [value for value in values if value not in after[name]]:
            yield Change("machines", "lost", f"{name} {some(lost, 4)}", loss=True)


def _member_changes(old: WheelFacts, new: WheelFacts) -> Iterator[Change]:
    for kind, path in _only_in(old, new):
        # Build backends move licences and other notes about, and nothing imports those.
        is_note = re.match(r"\*\.dist-info/(?!entry_points)", _stable_name(path))
        yield Change(kind, "lost", path, loss=not is_note)
    yield from (Change(kind, "gained", path) for kind, path in _only_in(new, old))
    before = _outside_libraries(old)
    after = _outside_libraries(new)
    yield from (Change("needs", "gained", name) for name in sorted(after - before))
    yield from (Change("needs", "lost", name) for name in sorted(before - after))


def _only_in(facts: WheelFacts, other: WheelFacts) -> Iterator[tuple[Literal["library", "file"], str]]:
    in_other = {_stable_name(member.path) for member in other.members}
    libraries = {library.member for library in facts.libraries}
    for member in facts.members:
        if _stable_name(member.path) not in in_other:
            yield "library" if member.path in libraries else "file", member.path


def _outside_libraries(facts: WheelFacts) -> set[str]:
    return {name for library in facts.libraries for name in library.needed}.difference(Subject(facts).bundled)


def _lower_bound(specifier: SpecifierSet | None) -> str | None:
    bounds = [part.version for part in specifier or () if part.operator in (">=", ">", "==", "~=", "===")]
    return max(bounds, key=numbers, default=None)


def _floors(facts: WheelFacts) -> dict[str, str | None]:
    """Return the lowest version of each thing that a machine must have."""
    subject = Subject(facts)
    policy = strictest_policy(subject.platforms)
    # Of a group of alternative libraries, a machine needs to load only the least demanding one.
    cuda = max((min(filter(None, map(built_with, group)), default=0) for group in subject.alternatives), default=0)
    try:
        python = _lower_bound(SpecifierSet(subject.requires_python))
    except InvalidSpecifier:
        python = None
    return {
        **versions_needed(facts.libraries),
        "glibc of the tag": policy.highest("GLIBC") if policy else None,
        "CUDA": str(cuda) if cuda else None,
        "driver": str(gpus.DRIVER_FOR_CUDA_MAJOR[cuda]) if cuda in gpus.DRIVER_FOR_CUDA_MAJOR else None,
        "Python": python,
        "torch": _lower_bound(subject.torch_specifier()),
    }


def _floor_changes(old: WheelFacts, new: WheelFacts) -> Iterator[Change]:
    before = _floors(old)
    after = _floors(new)
    old_policy = strictest_policy(Subject(old).platforms)
    for name in before | after:
        was = before.get(name)
        now = after.get(name)
        if padded(now or "", 4) < padded(was or "", 4):
            yield Change("floor", "lowered", name, was, now)
        elif padded(now or "", 4) > padded(was or "", 4):
            loss = was is not None
            if old_policy and name.startswith(("GLIBC", "CXXABI", "GCC")):
                # Machines are lost only beyond what the old tag already demanded of them.
                loss = not old_policy.allows(f"{name}_{now}")
            yield Change("floor", "raised", name, was, now, loss)


def _size_changes(old: WheelFacts, new: WheelFacts) -> Iterator[Change]:
    if old.size != new.size:
        yield _size_change("the wheel", old.size, new.size)
    before = {_stable_name(library.member): library.size for library in old.libraries} | describe(old).code_sizes
    after = {library.member: library.size for library in new.libraries if library.loadable} | describe(new).code_sizes
    for name, now in after.items():
        was = before.get(_stable_name(name))
        if was and max(was, now) > _NOTABLE_GROWTH * min(was, now):
            yield _size_change(name, was, now)


def _size_change(name: str, was: int, now: int) -> Change:
    shown = f"{format_size(now)} ({(now - was) / was:+.1%})"
    return Change("size", "grew" if now > was else "shrank", name, format_size(was), shown)
