"""Summarises what is inside a wheel."""

from collections import Counter

from msgspec import Struct

from kbuild.model.binaries import LibrarySummary, summarise
from kbuild.model.kernels import Kernel
from kbuild.model.stamp import Stamp
from kbuild.model.wheel_facts import Metadata, WheelFacts


class Inspection(Struct, frozen=True, kw_only=True):
    file: str
    sha256: str
    size: int
    readable: bool
    damaged: bool
    problems: tuple[str, ...]
    files: int
    unpacked_size: int
    metadata: Metadata | None
    tags: tuple[str, ...]
    code_sizes: dict[str, int]  # This sums the bytes of GPU code for each target over all libraries.
    libraries: tuple[LibrarySummary, ...]
    build: Stamp | None  # Only kbuild's own wheels have this.
    kernels: tuple[Kernel, ...] | None = None  # They are listed only on request.


def describe(facts: WheelFacts) -> Inspection:
    libraries = tuple(summarise(library, fatbins=True) for library in facts.libraries)
    problems = [f"{found.member}: {found.text}" if found.member else found.text for found in facts.archive_problems]
    problems += facts.unreadable
    sizes: Counter[str] = Counter()
    for library in libraries:
        sizes.update(library.code_sizes)
        problems += [f"{library.member}: {why}" for why in library.unreadable]
    return Inspection(
        file=facts.file,
        sha256=facts.sha256,
        size=facts.size,
        readable=facts.opened,
        damaged=bool(facts.archive_problems),
        problems=tuple(problems),
        files=len(facts.members),
        unpacked_size=sum(member.size for member in facts.members),
        metadata=facts.metadata,
        tags=facts.tags or (),
        code_sizes=dict(sorted(sizes.items(), key=lambda item: target_order(item[0]))),
        libraries=libraries,
        build=facts.stamp,
    )


def target_order(target: str) -> tuple[bool, str, int, str]:
    kind, _, arch = target.partition("_")
    return kind != "sm", kind, int(arch.rstrip("af") or 0), arch
