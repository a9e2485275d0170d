"""Collects what a kernel's author should hear about a wheel: the compilers' warnings, and the kernels that spill."""

from pathlib import Path

from kbuild.backends.base import Built
from kbuild.errors import FailedError
from kbuild.model import sandbox as paths
from kbuild.model.diagnostics import Diagnostic, without_repeats
from kbuild.model.kernels import Kernel
from kbuild.model.wheel_facts import WheelFacts
from kbuild.wheel.kernels import read_kernels
from kbuild.workspace.workspace import Workspace

_MOST_WARNINGS = 500  # They are kept in the manifest.
_MOST_KERNELS_OF_A_FILE = 5


def refuse_warnings(workspace: Workspace, built: Built) -> None:
    """A compiler's own -Werror would cover neither all the tools of nvcc, nor a project that overrides it."""
    warnings = [found for found in without_repeats(built.compiled.diagnostics) if found.severity == "warning"]
    if warnings and built.job.recipe.build.warnings == "error":
        texts = [f"{found.place}: warning: {found.message}\n{found.context}".strip() for found in warnings]
        raise FailedError(
            f"the compilers gave {len(warnings)} warning{'s' * (len(warnings) > 1)}, so no wheel was written",
            fix='correct the code, or remove build.warnings = "error" from the recipe',
            output="\n".join(texts).replace(f"{paths.SOURCES}/", f"{workspace.job.project.root}/"),
        )


def remarks_on(built: Built, wheel: Path, facts: WheelFacts) -> tuple[Diagnostic, ...]:
    said = without_repeats(built.compiled.diagnostics)[:_MOST_WARNINGS]
    if built.job.cell.profile == "debug":  # Such code keeps every variable in memory.
        return said
    spilling: dict[str, list[Kernel]] = {}
    for kernel in read_kernels(wheel, facts).kernels:
        # A library that the wheel only bundles names no source.
        if kernel.source and _spilled(kernel):
            spilling.setdefault(kernel.source, []).append(kernel)
    return (*said, *(_spills_of(source, kernels) for source, kernels in sorted(spilling.items())))


def _spilled(kernel: Kernel) -> int:
    return (kernel.resources.spills if kernel.resources else None) or 0


def _spills_of(source: str, kernels: list[Kernel]) -> Diagnostic:
    sized = sorted((-_spilled(kernel), kernel.short_name, kernel.arch) for kernel in kernels)
    lines = [f"  {name} for sm_{arch}: {-size} bytes" for size, name, arch in sized[:_MOST_KERNELS_OF_A_FILE]]
    if len(sized) > len(lines):
        lines.append("  `kbuild inspect --kernels` lists the others")
    message = "a kernel spills registers" if len(sized) == 1 else f"{len(sized)} kernels spill registers"
    return Diagnostic(
        file=f"{paths.SOURCES}/{source}", line=None, severity="note", message=message, context="\n".join(lines)
    )
