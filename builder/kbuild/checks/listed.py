"""Judging a stored wheel for a machine from its catalog entry, by the rules that `verify` has for the file."""

from kbuild.checks.fleet import judge
from kbuild.checks.subject import Subject
from kbuild.model.binaries import Fatbin, Library
from kbuild.model.fleet import Fit, Machine
from kbuild.model.store import Entry
from kbuild.model.versions import major
from kbuild.model.wheel_facts import Metadata, WheelFacts


class Judge:
    """Releases of one variant mostly need the same, so each kind is judged once."""

    def __init__(self, machines: dict[str, Machine]) -> None:
        self._machines = machines
        self._known: dict[object, dict[str, Fit]] = {}

    def fits(self, entry: Entry) -> dict[str, Fit]:
        kind = (entry.needs, entry.variant, *entry.file.split("-")[-3:])
        if kind not in self._known:
            self._known[kind] = judge(Subject(_facts(entry), machines=self._machines)).fits
        return self._known[kind]


def _facts(entry: Entry) -> WheelFacts:
    needs = entry.needs
    library = Library(
        member="the wheel",
        size=entry.size,
        machine="",
        kind="shared",
        needed=(f"libcudart.so.{major(needs.cuda)}", "libtorch_cuda.so"),
        version_needs={"libc.so.6": (f"GLIBC_{needs.glibc}",)} if needs.glibc else {},
        fatbins=(Fatbin(offset=0, images=needs.code),) if needs.code else (),
    )
    metadata = Metadata(name="", version="", requires=(f"torch{needs.torch}",), requires_python=needs.python)
    return WheelFacts(file=entry.file, size=entry.size, sha256=entry.sha256, libraries=(library,), metadata=metadata)
