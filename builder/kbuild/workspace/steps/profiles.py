"""Changes a compile for the profiles `lineinfo` and `debug`, whatever options the project gave it."""

import os
import posixpath
import re
from collections.abc import Sequence

from msgspec import structs

from kbuild.model.cells import Profile
from kbuild.model.sandbox import SOURCES
from kbuild.workspace.steps.launcher import Invocation
from kbuild.workspace.steps.plan import Plan

_OPTIMISES = re.compile(r"-O[0-9sgz]?|-Ofast|--?(lineinfo|generate-line-info)")
_FOR_ANOTHER_TOOL = ("-Xptxas", "--ptxas-options", "-Xcompiler", "--compiler-options")


def with_profile(command: Invocation, profile: Profile) -> Invocation:
    is_nvcc = posixpath.basename(command.argv[0]) == "nvcc"
    argv = list(command.argv)
    if profile == "lineinfo" and is_nvcc and not {"-G", "--device-debug"}.intersection(argv):
        argv.append("-lineinfo")
    elif profile == "debug" and is_nvcc:
        # The project's options may hold a -g1 for the host compiler, which a plain -g would not raise.
        argv = [*_without_optimisation(argv), "-G", "-O0", "-Xcompiler=-g2"]
    elif profile == "debug":
        argv += ["-O0", "-g2"]
    return structs.replace(command, argv=tuple(argv))


def _without_optimisation(argv: Sequence[str]) -> list[str]:
    """ptxas refuses to optimise code for a debugger, and nvcc warns of a second -O."""
    kept = []
    words = iter(argv)
    for word in words:
        name, equals, value = word.partition("=")
        if name in _FOR_ANOTHER_TOOL:
            options = [
                part for part in (value if equals else next(words, "")).split(",") if not _OPTIMISES.fullmatch(part)
            ]
            kept += [name, ",".join(options)] if options else []
        elif not _OPTIMISES.fullmatch(word):
            kept.append(word)
    return kept


def with_source_root(plan: Plan, root: str) -> Plan:
    """Make the host compiler's debugging information name the sources below `root`."""
    *earlier, host = plan.steps
    option = f"-fdebug-prefix-map={SOURCES}={root}"
    host = structs.replace(host, argv=(*host.argv, option), key=(*(host.key or ()), option))
    return structs.replace(plan, steps=(*earlier, host))


def renamed_sources(preprocessed: bytes, root: str) -> bytes:
    """Do the same for cicc, which has no such option, in the line markers of its input."""
    quoted = os.fsencode(re.sub(r'["\\]', r"\\\g<0>", root))
    return re.sub(
        rb'(?m)^(# \d+ ")' + re.escape(SOURCES.encode()) + b"/", lambda found: found[1] + quoted + b"/", preprocessed
    )
