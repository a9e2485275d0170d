"""Moves a release from one channel to another. Each channel gets files of its own, so none depends on another's."""

import functools
from collections.abc import Iterator

from msgspec import structs
from packaging.version import Version

from kbuild.errors import FailedError
from kbuild.model.events import Notice, Progress
from kbuild.model.store import Catalog, Entry
from kbuild.store.catalogs import Store, arrival
from kbuild.store.listing import StoreReport, report_of
from kbuild.store.releases import Release, moved_indexes


def promote(store: Store, release: Release, channel: str, keep: bool) -> StoreReport:
    origin = release.catalog
    entries = _movable(release, channel)
    files = {entry.file for entry in entries}
    target = store.catalog_to_change(channel, origin.name)
    waiting = [entry for entry in entries if entry.promoted_to is None]
    _refuse_failures(waiting, origin.channel)
    store.require_admissible(target, waiting)
    store.warn_if_new_channel(channel)
    store.register(channel, origin.name)
    writes = store.writes
    for entry in waiting:
        store.claim(target, entry)
    copied = [_copy(store, origin, target, entry) for entry in waiting]

    def delisted(catalog: Catalog) -> list[Entry]:
        return [structs.replace(entry, promoted_to=channel) for entry in catalog.wheels if entry.file in files]

    # Someone may yank the release while it is copied, so its yanks are read both before and after it is delisted.
    yanks = _yanks(store.catalog(origin.channel, origin.name), files)
    after = store.commit(target, functools.partial(_arrivals, target, copied, yanks), signing="arrivals")
    if not keep:
        left = store.commit(origin, delisted)
        if copied and _yanks(left, files) != yanks:
            after = store.commit(after, functools.partial(_arrivals, after, copied, _yanks(left, files)))
    for entry in after.wheels:
        if entry.file in files and (entry.yanked is not None or entry.promoted_to):
            state = f"promoted on to {entry.promoted_to}" if entry.promoted_to else f"yanked: {entry.yanked}"
            store.notify(Notice(f"in {channel}, {entry.file} is {state}", warning=True))
    for notice in moved_indexes(target, after, store.root().public_url or store.storage.url):
        store.notify(notice)
    _explain_later_versions(store, after, entries, changed=store.writes > writes)
    return report_of(store, after, (entry for entry in after.listed if entry.file in files))


def _movable(release: Release, channel: str) -> list[Entry]:
    """A wheel that already went to this channel is included, because the old channel's indexes may not say so yet."""
    entries = [entry for entry in release.entries if entry.yanked is None and entry.promoted_to in (None, channel)]
    first = release.entries[0]
    name = f"{release.catalog.name} {first.version}"
    if not entries and first.promoted_to:
        raise FailedError(f"{name} was promoted to {first.promoted_to}", fix=f"use --from {first.promoted_to}")
    if not entries:
        raise FailedError(f"{name} was yanked", fix="undo that first: kbuild store yank --undo")
    return entries


def _refuse_failures(entries: list[Entry], channel: str) -> None:
    for entry in entries:
        for failure in entry.standing_failures:
            fix = f"yank that wheel, or publish it to {channel} again with a later pass or with --waive-failures REASON"
            raise FailedError(f"{entry.file} {failure.summary}", fix=fix, output=failure.problem)


def _explain_later_versions(store: Store, catalog: Catalog, promoted: list[Entry], changed: bool) -> None:
    """Promoting an old version looks like a way to roll back, but installers go on taking the newest."""
    version = Version(promoted[0].version)
    variants = {entry.variant for entry in promoted}
    offered = [Version(entry.version) for entry in catalog.offered if entry.variant in variants]
    later = [other for other in offered if other > version and (version.is_prerelease or not other.is_prerelease)]
    if not later:
        return
    text = f"{catalog.channel} still offers {catalog.name} {max(later)}"
    fix = f"to go back, run: kbuild store rollback {catalog.name} {version} --channel {catalog.channel}"
    if not changed:
        raise FailedError(f"{version} was promoted before, so nothing changed, and {text}", fix=fix)
    store.notify(Notice(f"{text}; {fix}", warning=True))


def _yanks(catalog: Catalog, files: set[str]) -> dict[str, str]:
    return {entry.file: entry.yanked for entry in catalog.wheels if entry.file in files and entry.yanked is not None}


def _arrivals(start: Catalog, copied: list[Entry], yanks: dict[str, str], catalog: Catalog) -> Iterator[Entry]:
    known = catalog.items
    for new in copied:
        old = known.get(new.file)
        files = new.files | old.files if isinstance(old, Entry) else new.files
        entry = arrival(start, known, structs.replace(new, files=files))
        yield structs.replace(entry, promoted_to=None, yanked=yanks.get(new.file, entry.yanked))


def _copy(store: Store, origin: Catalog, target: Catalog, entry: Entry) -> Entry:
    """A file that the target already has beside the wheel stays, as it does when a wheel is published again."""

    def copy(name: str, sha256: str, size: int | None = None) -> str:
        key = origin.key_of(entry, name)
        chunks = functools.partial(store.storage.stream, key)
        try:
            store.put(target.key_of(entry, name), chunks, sha256, size or sum(map(len, chunks())))
        except FileNotFoundError:
            fix = "if it was not just deleted, publish it again, which restores it"
            raise FailedError(f"the store has lost {key}", fix=fix) from None
        return sha256

    store.notify(Progress(entry.file, "copying"))
    copy(entry.file, entry.sha256, entry.size)
    files = {}
    for name, sha256 in entry.files.items():
        files[name] = store.storage.sha256(target.key_of(entry, name)) or copy(name, sha256)
    store.notify(Progress(entry.file, "copied", finished=True))
    return structs.replace(entry, files=files)
