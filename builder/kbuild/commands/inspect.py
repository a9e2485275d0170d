"""`kbuild inspect` shows what is inside wheels."""

from pathlib import Path

from msgspec import Struct, structs

from kbuild.model.events import Listener, ignore
from kbuild.model.forms import Paths
from kbuild.model.wheel_facts import WheelFacts
from kbuild.wheel.inspection import Inspection, describe
from kbuild.wheel.opening import for_each_wheel, wheel_paths


class InspectReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    wheels: tuple[Inspection, ...]


def inspect(wheels: Paths, *, kernels: bool = False, notify: Listener = ignore) -> InspectReport:
    """With `kernels`, also unpack every cubin, and list its kernels with their resources."""
    inspections = for_each_wheel(wheel_paths(wheels), _with_kernels if kernels else _without_kernels, notify)
    return InspectReport(wheels=tuple(inspections))


def _without_kernels(_: Path, facts: WheelFacts) -> Inspection:
    return describe(facts)


def _with_kernels(path: Path, facts: WheelFacts) -> Inspection:
    from kbuild.wheel.kernels import read_kernels  # pyelftools is slow to import.

    inspection = describe(facts)
    found = read_kernels(path, facts)
    return structs.replace(inspection, kernels=tuple(found.kernels), problems=(*inspection.problems, *found.unreadable))
