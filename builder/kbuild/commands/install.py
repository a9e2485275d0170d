"""`kbuild install` installs the stored wheel that fits this machine."""

import contextlib

from msgspec import Struct
from packaging.version import InvalidVersion, Version

from kbuild.checks.verdict import trusted_keys
from kbuild.errors import UsageError
from kbuild.host.python import find_interpreter
from kbuild.installing.fitting import local_target
from kbuild.installing.installer import Installer
from kbuild.installing.selection import Choice, Rejection, Selector
from kbuild.installing.source import Trust, open_source
from kbuild.installing.undo import installed_version
from kbuild.model.cells import profile_named
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.forms import PathLike, Paths, Words
from kbuild.model.store import DEFAULT_CHANNEL


class InstallReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    python: str
    installed: Choice | None  # This is None if no wheel fits.
    replaced: str | None = None  # This version was installed before.
    signature_checked: bool = False
    imported: tuple[str, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    unknown: bool = False  # Some of the rejected wheels could not be checked.


def install(
    name: str,
    *,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    python: PathLike | None = None,
    sm: Words = (),
    profile: str = "release",
    trust: Paths = (),
    require_signed_catalog: bool = False,
    no_deps: bool = False,
    notify: Listener = ignore,
) -> InstallReport:
    """Nothing is installed until the file has the right hash and signature, and passes `verify` for this machine.

    If the wheel's requirements are then not met, or it cannot be imported, the environment is put back as it was.
    """
    trusted = Trust(trusted_keys(trust), require_signed_catalog)
    interpreter = find_interpreter(python)
    source = open_source(name, store, channel, trusted, notify)
    target = local_target(interpreter, sm)
    selected = Selector(source, notify, profile_named(profile)).choose({"local": target})
    choice = selected.machines["local"]
    entry = source.catalog.entry(choice.file) if choice else None
    considered = [entry] if entry else source.catalog.listed
    if interpreter.torch is None and considered and all(wheel.needs.torch for wheel in considered):
        fix = "install torch first, which kbuild never does, or name another environment with --python"
        raise UsageError(f"{interpreter.executable} has no torch", fix=fix)
    if entry is None:
        rejected = selected.rejected["local"]
        unknown = bool(selected.unknown)
        return InstallReport(python=interpreter.executable, installed=None, rejected=rejected, unknown=unknown)
    previous = installed_version(interpreter, source.catalog.name)
    with contextlib.suppress(InvalidVersion):
        if previous and Version(Version(previous).public) > Version(entry.version):
            text = f"this is a downgrade: {source.catalog.name} {previous} is replaced by {entry.labelled_version}"
            notify(Notice(text, warning=True))
    names = Installer(source, entry, interpreter, no_deps, notify).install(target)
    return InstallReport(
        python=interpreter.executable,
        installed=choice,
        replaced=previous,
        signature_checked=trusted.keys is not None,
        imported=names,
    )
