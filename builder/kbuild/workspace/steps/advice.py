"""Finds the files that spend most of their time on parsing a framework's headers."""

from collections.abc import Mapping, Sequence

from kbuild.frameworks.base import SlowHeaders
from kbuild.model.sandbox import PREFIX
from kbuild.workspace.steps.costs import CompileStep
from kbuild.workspace.steps.plan import HOST, PREPROCESS

_LEAST_SECONDS = 10.0
_LEAST_SHARE_OF_TEXT = 2 / 3


def parsing_seconds(steps: Sequence[CompileStep]) -> float:
    """Estimate the time that goes to parsing, or return 0 if that is not most of a slow compile.

    cudafe++ does little else than parse the file. Each run of cicc parses it again, and so does the host compiler.
    """
    once = sum(step.cpu_seconds for step in steps if step.name == "cudafe++")
    seconds = once + sum(step.cpu_seconds for step in steps if step.name == PREPROCESS)
    seconds += sum(min(once, step.cpu_seconds) for step in steps if step.name.startswith(("cicc", HOST)))
    total = sum(step.cpu_seconds for step in steps)
    return seconds if once and total >= _LEAST_SECONDS and seconds > total / 2 else 0.0


def advice_on(headers: SlowHeaders, steps: Sequence[CompileStep], sizes: Mapping[str, int]) -> str:
    """`sizes` has the size of each file that the compile read."""
    # The standard library and CUDA are left out, because every file needs some of them.
    sizes = {path: size for path, size in sizes.items() if not path.startswith(f"{PREFIX}/")}
    share = sum(size for path, size in sizes.items() if headers.folder in path) / max(1, sum(sizes.values()))
    if share < _LEAST_SHARE_OF_TEXT:
        return ""
    total = sum(step.cpu_seconds for step in steps)
    parsing = f"about {parsing_seconds(steps):.0f} s of its {total:.0f} s go to parsing"
    return f"{parsing}, and {headers.name} are {share:.0%} of what it includes. {headers.fix}"
