"""Will the dynamic loader take these libraries, and bind them to the right things?"""

import re
from collections.abc import Iterator

from kbuild.checks.subject import Subject
from kbuild.model.findings import Finding, finding
from kbuild.model.symbols import DRIVER_SYMBOL, NEVER_BUNDLED


def damage(subject: Subject) -> Iterator[Finding]:
    fix = "link it again. If patchelf or strip edited it, use current versions, and strip first."
    for library in subject.facts.libraries:
        if library.damage:
            yield finding("elf-damaged", library.member, library.damage[0], fix, library.damage[1:])


def exec_stack(subject: Subject) -> Iterator[Finding]:
    for library in subject.loadable:
        # The kernel still grants one to a program. It is dlopen that refuses.
        if library.exec_stack and library.kind == "shared":
            yield finding(
                "exec-stack",
                library.member,
                "it asks for an executable stack, which glibc 2.41 and later refuse to load",
                "link with -Wl,-z,noexecstack, and give assembly files a .note.GNU-stack section.",
            )


def is_relative(search_path: str) -> bool:
    return re.match(r"\$(ORIGIN|\{ORIGIN\})(/|$)", search_path) is not None


def search_paths(subject: Subject) -> Iterator[Finding]:
    for library in subject.loadable:
        leaks = [path for path in library.search_paths if not is_relative(path)]
        if leaks:
            yield finding(
                "rpath-leak",
                library.member,
                "it looks for libraries in folders outside the installation, where others may put anything",
                "keep only paths that start with $ORIGIN (CMake: INSTALL_RPATH).",
                dict.fromkeys(path or "(empty: the working directory)" for path in leaks),
            )


def bundled_runtime(subject: Subject) -> Iterator[Finding]:
    for library in subject.loadable:
        match = NEVER_BUNDLED.match(library.file_name) or NEVER_BUNDLED.match(library.soname)
        if match and (match[1] == "cuda" or not subject.is_torch):
            owner = "the NVIDIA driver, which must match the kernel module" if match[1] == "cuda" else "torch"
            yield finding(
                "bundled-runtime",
                library.member,
                f"the wheel ships its own copy of lib{match[1]}, a part of {owner}",
                f"leave it out: auditwheel repair --exclude 'lib{match[1]}.so*'.",
            )


def underlinked(subject: Subject) -> Iterator[Finding]:
    for library in subject.loadable:
        calls = subject.outside_imports(library, DRIVER_SYMBOL)
        if calls and not any(re.match(r"libcuda[.-]", name) for name in subject.all_needed(library)):
            yield finding(
                "underlinked",
                library.member,
                "it calls the driver API without needing libcuda, so it loads only if something else did",
                "get these functions through cudaGetDriverEntryPointByVersion, or link with -lcuda.",
                calls,
            )
