"""Lets cicc run beside cudafe++, where nvcc runs one after the other.

All that cicc takes from cudafe++ is the module id, which nvcc puts into the names of a file's internal symbols. It is
made from the file's path and its first external definition, and `shipped/unit.h` supplies that definition. So cudafe++
can work the id out at once from that line alone. The real one is compared with it afterwards.
"""

import posixpath
from collections.abc import Sequence

from msgspec import Struct, structs

from kbuild.workspace.steps.launcher import Launcher
from kbuild.workspace.steps.plan import Plan, Step, value_after

UNIT_OPTION = "-DKBUILD_UNIT="


class Prediction(Struct, frozen=True, kw_only=True):
    plan: Plan
    source: str  # The path of the file that stands for the whole source.
    text: bytes
    predicted: str
    real: str

    def was_wrong(self, launcher: Launcher) -> bool:
        """That happens if a project includes a definition of its own before kbuild's header."""
        real = launcher.read(self.real)
        return real is not None and real != launcher.read(self.predicted)


def predict_module_id(plan: Plan, argv: Sequence[str]) -> Prediction | None:
    """`argv` is nvcc's command. Returns None unless cudafe++ makes the id, and kbuild's header decides it."""
    units = [word.removeprefix(UNIT_OPTION) for word in argv if word.startswith(UNIT_OPTION)]
    front = next((step for step in plan.steps if step.name == "cudafe++"), None)
    if len(units) != 1 or front is None or "--gen_module_id_file" not in front.argv or len(front.inputs) != 1:
        return None
    predicted = value_after(front.argv, "--module_id_file_name")
    folder = posixpath.dirname(predicted)
    source = f"{folder}/first_definition.ii"
    real = f"{folder}/real.module_id"
    stand_ins = {front.inputs[0]: source, value_after(front.argv, "--gen_c_file_name"): f"{source}.cpp"}
    early = Step(name="module id", argv=_renamed(front.argv, stand_ins), outputs=(predicted,))
    moved = {predicted: real}
    whole = structs.replace(front, argv=_renamed(front.argv, moved), outputs=_renamed(front.outputs, moved))
    position = plan.steps.index(front)
    return Prediction(
        plan=structs.replace(plan, steps=(*plan.steps[:position], whole, early, *plan.steps[position + 1 :])),
        source=source,
        text=f"char {units[0]} = 1;\n".encode(errors="surrogateescape"),
        predicted=predicted,
        real=real,
    )


def _renamed(words: Sequence[str], names: dict[str, str]) -> tuple[str, ...]:
    return tuple(names.get(word, word) for word in words)
