"""Keeps the failures of published wheels, so that losing a receipt does not undo one."""

import shlex
from collections.abc import Sequence

from msgspec import Struct, structs

from kbuild.errors import FailedError
from kbuild.model.events import Notice
from kbuild.model.manifest import Artifact
from kbuild.model.receipt import FailedRun
from kbuild.model.store import ROOT_FILE, Catalog, Entry, Root, merged
from kbuild.store.catalogs import Store
from kbuild.store.listing import Listed, StoreReport, report_of
from kbuild.system.files import sha256_bytes


class FailedWheel(Struct, frozen=True):
    project: str
    wheel: Artifact
    failures: tuple[FailedRun, ...]
    receipts: dict[str, bytes]


def copies_of(store: Store, project: str, file: str, sha256: str) -> list[tuple[Catalog, Entry]]:
    """Find the entries of these bytes in every channel. A damaged catalog is an error, as it may hold a failure."""
    root = store.document(ROOT_FILE, Root)
    copies = []
    for channel, name in root.pairs if root else ():
        if name == project:
            catalog = store.catalog(channel, name)
            entry = catalog.entry(file)
            if entry and entry.sha256 == sha256:
                copies.append((catalog, entry))
    return copies


def yank_command(store: Store, catalog: Catalog, entry: Entry, failure: FailedRun) -> str:
    """The version has the wheel's label, so that the other wheels of the release stay on offer."""
    place = ["--store", store.storage.location, "--channel", catalog.channel]
    reason = ["--reason", f"it {failure.summary}"]
    return shlex.join(["kbuild", "store", "yank", catalog.name, entry.labelled_version, *place, *reason])


def record_failures(store: Store, wheels: Sequence[FailedWheel]) -> StoreReport:
    store.storage.require_writable()
    store.root()
    work = []
    for failed in wheels:
        copies = copies_of(store, failed.project, failed.wheel.file, failed.wheel.sha256)
        if not copies:
            fix = "check --store. A wheel that was never published needs no record, because its receipt holds it back"
            raise FailedError(f"the store does not have these bytes of {failed.wheel.file}", fix=fix)
        work += [(failed, catalog.channel) for catalog, _ in copies]
    listed: list[Listed] = []
    for failed, channel in work:
        catalog = _record(store, store.catalog_to_change(channel, failed.project), failed)
        entries = [entry for entry in catalog.listed if entry.file == failed.wheel.file]
        listed += report_of(store, catalog, entries).wheels
        for entry in entries:
            if entry.yanked is None and entry.standing_failures:
                command = yank_command(store, catalog, entry, entry.standing_failures[0])
                store.notify(Notice(f"{channel} still offers {entry.file}. To stop that, run: {command}", warning=True))
    return StoreReport(store=store.storage.location, wheels=tuple(listed))


def _record(store: Store, catalog: Catalog, failed: FailedWheel) -> Catalog:
    files = {}
    if known := catalog.entry(failed.wheel.file):
        for name, data in failed.receipts.items():
            files[name] = sha256_bytes(store.create(catalog.key_of(known, name), data, sha256_bytes(data)))

    def edit(current: Catalog) -> list[Entry]:
        entry = current.entry(failed.wheel.file)
        if entry is None:  # It was deleted in the meantime.
            return []
        return [merged(entry, structs.replace(entry, files=entry.files | files, failures=failed.failures))]

    # A key does not sign failures, because believing a false one can only make a team more careful.
    return store.commit(catalog, edit, signing="nothing")
