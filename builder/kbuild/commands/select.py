"""`kbuild select` says which stored wheel fits this machine, or each machine of a fleet."""

from pathlib import Path

from msgspec import structs

from kbuild.checks.verdict import trusted_keys
from kbuild.errors import UsageError
from kbuild.host.fleet import read_fleet
from kbuild.host.python import find_interpreter
from kbuild.installing.fitting import Target, local_target
from kbuild.installing.pins import requirements_files, uv_settings
from kbuild.installing.selection import Selector, SelectReport
from kbuild.installing.source import Trust, open_source
from kbuild.model.cells import profile_named
from kbuild.model.events import Listener, ignore
from kbuild.model.fleet import Fleet
from kbuild.model.forms import PathLike, Paths, Words, split
from kbuild.model.store import DEFAULT_CHANNEL


def select(
    name: str,
    *,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    fleet: PathLike | Fleet | None = None,
    python: PathLike | None = None,
    sm: Words = (),
    profile: str = "release",
    trust: Paths = (),
    require_signed_catalog: bool = False,
    requirements: bool = False,
    uv: bool = False,
    out: PathLike | None = None,
    notify: Listener = ignore,
) -> SelectReport:
    """`name` may have a version specifier. Without `fleet`, the answer is for this machine, under the key "local".

    With `requirements` or `uv`, one wheel for all machines is preferred, and the report's `pins` hold the text.
    """
    if requirements and uv:
        raise UsageError("--requirements and --uv exclude each other", fix="leave one of them out")
    if out is not None and not requirements:
        raise UsageError("--out is for requirements files", fix="add --requirements")
    source = open_source(name, store, channel, Trust(trusted_keys(trust), require_signed_catalog), notify)
    report = Selector(source, notify, profile_named(profile)).choose(
        _targets(fleet, python, sm), prefer_one=requirements or uv
    )
    pins = []
    if requirements:
        pins = requirements_files(report.machines, None if out is None else Path(out), notify)
    elif uv:
        pins = uv_settings(source.catalog.name, report.machines)
    return structs.replace(report, pins=tuple(pins))


def _targets(fleet: PathLike | Fleet | None, python: PathLike | None, sm: Words) -> dict[str, Target]:
    if fleet is None or fleet == "local":
        return {"local": local_target(find_interpreter(python), sm)}
    if python or split(sm):
        raise UsageError("--python and --sm describe this machine", fix="leave them out with --fleet")
    machines = (fleet if isinstance(fleet, Fleet) else read_fleet(Path(fleet))).machines
    return {name: Target((machine,)) for name, machine in machines.items()}
