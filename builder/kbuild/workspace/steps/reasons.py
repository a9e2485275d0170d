"""Says why a file was compiled again, by comparing its compile with the last one in the same cell."""

from collections.abc import Mapping

from msgspec import Struct

from kbuild.model.findings import some
from kbuild.workspace.steps.inputs import ABSENT

NO_CACHE = "the build was told to use no cache"
NEVER_CACHED = "its compiler is not one from the lock, so its work is never cached"
NEW = "this machine had not compiled it for this cell before"
NOT_KEPT = "its last compile failed, or the cache no longer has the object"


class LastCompile(Struct, frozen=True, kw_only=True):
    tools: str
    kbuild: str
    source_root: str | None
    cwd: str
    argv: tuple[str, ...]


def changed_command(before: LastCompile, now: LastCompile) -> str:
    reasons = []
    if before.tools != now.tools:
        reasons.append("the lock gives it another toolchain, or other libraries or sources")
    if before.kbuild != now.kbuild:
        reasons.append("kbuild's own code has changed")
    if added := [word for word in now.argv if word not in before.argv]:
        reasons.append(f"its command gained {some(added)}")
    if removed := [word for word in before.argv if word not in now.argv]:
        reasons.append(f"its command lost {some(removed)}")
    if before.argv != now.argv and not added and not removed:
        reasons.append("its options have another order")
    if before.source_root != now.source_root:
        reasons.append("`build` and `develop` give its sources different names for debuggers")
    if before.cwd != now.cwd:
        reasons.append(f"it is compiled in {now.cwd}, and no longer in {before.cwd}")
    return ", and ".join(reasons)


def changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    changes = []
    for name, state in before.items():
        if now[name] == state:
            continue
        if name.startswith("$"):
            changes.append(f"the variable {name[1:]} changed")
        elif state == ABSENT:
            changes.append(f"{name} is new, and the compiler had looked for it")
        else:
            changes.append(f"{name} {'is gone' if now[name] == ABSENT else 'changed'}")
    return some(changes) if changes else "its object is no longer in the cache"
