"""Do the binaries keep the platform tag's promise?"""

import re
from collections.abc import Iterator

from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name

from kbuild.checks.policy import Policy, split_platform, strictest_policy, system_libraries
from kbuild.checks.subject import Subject
from kbuild.model.binaries import Library, highest_versions
from kbuild.model.findings import Finding, finding
from kbuild.model.symbols import LOADER, PROVIDED_AT_RUN_TIME

_REBUILD = "build in a container (kbuild build --runner auto). Renaming the file does not help."


def tags(subject: Subject) -> Iterator[Finding]:
    facts = subject.facts
    if subject.name is None or len(facts.dist_infos) != 1:
        return
    member = f"{facts.dist_infos[0]}/WHEEL"
    if _inner_tags(facts.tags or ()) != subject.tags and not any(p.member == member for p in facts.archive_problems):
        outer = ", ".join(sorted(map(str, subject.tags)))
        message = f"the file name is tagged {outer}, and WHEEL says {', '.join(facts.tags or ()) or 'nothing'}"
        yield finding("tag-mismatch", member, message, _REBUILD)
    cpus = {platform: (split_platform(platform) or ("", platform))[1] for platform in subject.platforms}
    for library in subject.loadable:
        if wrong := [name for name, cpu in cpus.items() if cpu != library.machine and _is_linux_or_any(name)]:
            message = f"it is built for {library.machine}, and the wheel is tagged {', '.join(wrong)}"
            yield finding("tag-mismatch", library.member, message, "build and tag one wheel for each CPU.")


def _is_linux_or_any(platform: str) -> bool:
    return platform == "any" or split_platform(platform) is not None


def _inner_tags(lines: tuple[str, ...]) -> frozenset[Tag] | None:
    try:
        # A compound tag multiplies out, so its length is bounded first.
        if sum(map(len, lines)) > 4096:
            return None
        return frozenset(tag for line in lines for tag in parse_tag(line[:256]))
    except ValueError:
        return None


def symbol_versions(subject: Subject) -> Iterator[Finding]:
    policy = strictest_policy(subject.platforms)
    musl = next((platform for platform in subject.platforms if platform.startswith("musllinux")), None)
    for library in subject.loadable:
        if policy:
            yield from _against_policy(subject, library, policy)
        if musl and (glibc := library.symbol_versions.get("GLIBC")) and "libc.so.6" in library.needed:
            message = f"it needs GLIBC_{glibc}, and its tag {musl} promises musl"
            yield finding("symbol-version", library.member, message, "tag it manylinux, or link it against musl.")


def _against_policy(subject: Subject, library: Library, policy: Policy) -> Iterator[Finding]:
    # A copy in the wheel under a name of its own supplies its own versions. The system's names never do.
    outside = [
        version
        for name, versions in library.version_needs.items()
        if name not in subject.bundled or name in policy.libraries
        for version in versions
        if not policy.allows(version)
    ]
    for kind in sorted({version.partition("_")[0] for version in outside}):
        versions = [version for version in outside if version.partition("_")[0] == kind]
        highest = highest_versions(versions).get(kind)
        yield finding(
            "symbol-version",
            library.member,
            f"it needs {f'{kind}_{highest}' if highest else versions[0]},"
            f" and {policy.platform} allows {kind} up to {policy.highest(kind)}",
            _REBUILD,
            sorted(symbol.name for symbol in library.imports if symbol.version in versions),
        )
    for name in policy.forbidden.keys() & library.needed:
        if used := sorted(
            {symbol.name for symbol in library.imports if not symbol.weak}.intersection(policy.forbidden[name])
        ):
            message = f"it uses symbols of {name} that {policy.platform} does not promise"
            yield finding("symbol-version", library.member, message, f"link {name} statically.", used)


def undeclared_libraries(subject: Subject) -> Iterator[Finding]:
    policy = strictest_policy(subject.platforms)
    system = policy.libraries if policy else system_libraries()
    required = {requirement.name for requirement in subject.required()}
    for library in subject.loadable:
        missing = [
            name
            for name in library.needed
            if name not in system and name not in subject.bundled and not supplied_by_others(name, required)
        ]
        if missing:
            yield finding(
                "undeclared-library",
                library.member,
                "it needs libraries that neither the platform tag, the wheel nor its requirements supply",
                "link them statically, ship them in the wheel, or require a package that has them.",
                missing,
            )


def supplied_by_others(library: str, required: set[str]) -> bool:
    """By the driver, CUDA, torch, the loader or a required package."""
    if PROVIDED_AT_RUN_TIME.match(library) or LOADER.match(library) or library.startswith("libc.musl"):
        return True
    return _from_requirement(library, set(map(canonicalize_name, required)))


def _from_requirement(library: str, required: set[str]) -> bool:
    """By name, since the other wheels are not at hand: libtvm_ffi.so goes with apache-tvm-ffi."""
    stem = canonicalize_name(re.sub(r"^lib|(-[0-9a-f]{6,})?[.\d]*\.so.*$", "", library))
    return bool(stem) and any(
        f"-{stem}-" in f"-{name}-" or f"{stem}-".startswith(f"{name.removeprefix('lib')}-") for name in required
    )
