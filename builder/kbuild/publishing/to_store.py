"""Publishes to a store. Each name is claimed, each file is uploaded and read back, and the catalog is written last."""

import functools
from collections.abc import Sequence
from urllib.parse import quote

from msgspec import structs

from kbuild.bundles.rule import Candidate, require_qualified, with_stored_failures
from kbuild.formats import documents
from kbuild.formats.provenance import PREDICATE_TYPE, PROVENANCE_SUFFIX, TEST_RESULT_TYPE, envelope_describes, statement
from kbuild.model.events import Listener, Notice, Progress
from kbuild.model.manifest import MANIFEST_SUFFIX, MANIFEST_VERSION, Artifact, Manifest
from kbuild.model.store import METADATA_SUFFIX, ROOT_FILE, Catalog, Entry, Root, checked_channel, merged
from kbuild.publishing.attesting import signed_receipts
from kbuild.publishing.report import Action, Published, PublishOptions
from kbuild.store.catalogs import arrival
from kbuild.store.choose import checked_public_url, open_store
from kbuild.store.failures import copies_of, yank_command
from kbuild.store.releases import moved_indexes
from kbuild.system.files import chunks_of, sha256_bytes


class StoreTarget:
    def __init__(self, options: PublishOptions, notify: Listener) -> None:
        self.store = open_store(options.store, options.key, notify)
        self.store.storage.require_writable()
        self.channel = checked_channel(options.channel)
        self.public_url = checked_public_url(options.public_url)
        self.notify = notify

    def publish(self, candidates: Sequence[Candidate], failure_waiver: str, dry_run: bool) -> list[Published]:
        root = self.store.document(ROOT_FILE, Root)
        if root is None:
            self.store.refuse_foreign_page()
        candidates = [self._with_failures(candidate, failure_waiver) for candidate in candidates]
        projects: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            projects.setdefault(candidate.name, []).append(candidate)
        catalogs = {name: self.store.catalog_to_change(self.channel, name) for name in projects}
        for name, own in projects.items():
            self.store.require_admissible(catalogs[name], [candidate.entry for candidate in own])
        before = {entry.file: entry for catalog in catalogs.values() for entry in catalog.wheels}
        require_qualified(candidates, before)
        self.store.warn_if_new_channel(self.channel)

        base_url = self.public_url or (root and root.public_url) or self.store.storage.url
        changed: set[str] = set()
        for name, own in projects.items():
            start = catalogs[name]
            catalogs[name] = self._rehearse(start, own, changed) if dry_run else self._commit(start, own, changed)
            for notice in moved_indexes(start, catalogs[name], base_url):
                self.notify(notice)
        after = {entry.file: entry for catalog in catalogs.values() for entry in catalog.wheels}
        reports = []
        for candidate in candidates:
            file = candidate.entry.file
            action: Action = "published"
            if file in before:
                action = "updated" if file in changed else "unchanged"
            reports.append(self._report(catalogs[candidate.name], after[file], action, base_url))
        return reports

    def _with_failures(self, candidate: Candidate, waiver: str) -> Candidate:
        """A failure that any channel has recorded counts, even if its receipt is no longer beside the wheel."""
        copies = copies_of(self.store, candidate.name, candidate.entry.file, candidate.entry.sha256)
        stored = [failure for _, entry in copies for failure in entry.failures or ()]
        candidate = with_stored_failures(candidate, stored, waiver)
        for failure in candidate.entry.standing_failures[:1]:
            for catalog, entry in copies:
                if entry in catalog.offered:
                    text = f"{catalog.channel} already offers {entry.file}"
                    if failure not in (entry.failures or ()):
                        text += ", and `kbuild store record-failure` records its failure there"
                    command = yank_command(self.store, catalog, entry, failure)
                    self.notify(Notice(f"{text}. To stop offering it, run: {command}", warning=True))
        return candidate

    def _rehearse(self, catalog: Catalog, candidates: list[Candidate], changed: set[str]) -> Catalog:
        """Return the catalog that `_commit` would write, and fill `changed` as it would."""
        entries = []
        for candidate in candidates:
            known = catalog.entry(candidate.entry.file)
            entry = merged(known, candidate.entry)
            added = list(self._proofs(candidate))
            if symbols := candidate.bundle.manifest.symbols:
                added.append(symbols.file)
            entries.append(structs.replace(entry, files=dict.fromkeys(added, "") | entry.files))
            if entries[-1] != known:
                changed.add(entry.file)
        return catalog.with_items(entries)

    def _commit(self, catalog: Catalog, candidates: list[Candidate], changed: set[str]) -> Catalog:
        """Publish one project's wheels, and add to `changed` each wheel for which anything was written."""
        self.store.register(self.channel, catalog.name, self.public_url)
        for candidate in candidates:  # Claims come first, so that a lost race is known before anything large is sent.
            self.store.claim(catalog, candidate.entry)
        uploaded = []
        for candidate in candidates:
            writes = self.store.writes
            uploaded.append(self._upload(catalog, candidate))
            if self.store.writes > writes:
                changed.add(candidate.entry.file)

        def edit(current: Catalog) -> list[Entry]:
            known = current.items
            return [arrival(catalog, known, entry) for entry in uploaded]

        # One write lists them all, so readers see either the whole release or none of it.
        return self.store.commit(catalog, edit, signing="arrivals")

    def _upload(self, catalog: Catalog, candidate: Candidate) -> Entry:
        entry = candidate.entry
        bundle = candidate.bundle
        files = dict(entry.files)
        known = catalog.entry(entry.file)

        def create(name: str, data: bytes, *, replace: bool = False) -> bytes:
            listed = known.files.get(name) if known else None
            stored = self.store.create(catalog.key_of(entry, name), data, sha256_bytes(data) if replace else listed)
            files[name] = sha256_bytes(stored)
            return stored

        self.notify(Progress(entry.file, "uploading"))
        key = catalog.key_of(entry)
        self.store.put(key, functools.partial(chunks_of, bundle.path), entry.sha256, entry.size)
        metadata = candidate.metadata
        self.store.put(key + METADATA_SUFFIX, lambda: [metadata], sha256_bytes(metadata), len(metadata))
        # Several builds may give the same bytes. The first manifest stays, and decides which other files belong.
        name = entry.file + MANIFEST_SUFFIX
        stored = create(name, documents.read_bytes(bundle.path.with_name(name)))
        manifest = documents.decode(stored, Manifest, MANIFEST_VERSION, key + MANIFEST_SUFFIX, self.notify)
        for artifact in _archives(manifest, bundle.manifest, known):
            chunks = functools.partial(chunks_of, bundle.file(artifact))
            self.store.put(catalog.key_of(entry, artifact.file), chunks, artifact.sha256, artifact.size)
            files[artifact.file] = artifact.sha256
        create(entry.file + PROVENANCE_SUFFIX, statement(manifest))
        for name, data in self._proofs(candidate).items():
            stored = create(name, data)
            if name not in candidate.receipts and not _is_signature_of(entry, stored):
                create(name, data, replace=True)  # Another wheel's signature was lying under this name.
        self.notify(Progress(entry.file, "stored", finished=True))
        return structs.replace(entry, files=files, commit=manifest.source.commit)

    def _proofs(self, candidate: Candidate) -> dict[str, bytes]:
        """Return the receipts and signatures. The key signs the files that were checked here, never the store's."""
        files = candidate.receipts | candidate.bundle.signatures(self.notify)
        if key := self.store.key:
            files |= candidate.bundle.signed_provenance(key)
            files |= signed_receipts(candidate.evidence.files, candidate.entry.code, key)
        return files

    def _report(self, catalog: Catalog, entry: Entry, action: Action, base_url: str) -> Published:
        if entry.yanked is not None or entry.promoted_to:
            state = f"promoted to {entry.promoted_to}" if entry.promoted_to else "yanked"
            self.notify(Notice(f"{entry.file} was {state}, and publishing it again does not undo that", warning=True))
        siblings = (other for other in catalog.listed if other.version == entry.version)
        if action == "published" and any(other.yanked is not None for other in siblings):
            self.notify(Notice(f"other wheels of this version are yanked, and {entry.file} is not", warning=True))
        return Published(
            file=entry.file,
            sha256=entry.sha256,
            action=action,
            url=base_url + quote(catalog.key_of(entry)),
            index_url=base_url + quote(catalog.index_of(entry.variant)),
            untested=entry.untested,
            signed=entry.signed,
            failures=entry.shown_failures,
        )


def _is_signature_of(entry: Entry, data: bytes) -> bool:
    return any(envelope_describes(data, entry.file, entry.sha256, kind) for kind in (PREDICATE_TYPE, TEST_RESULT_TYPE))


def _archives(stored: Manifest, ours: Manifest, known: Entry | None) -> list[Artifact]:
    """Return those of a bundle's archives that belong beside the wheel whose first manifest is `stored`."""
    archives = [archive for archive in (ours.tests, ours.symbols) if archive in (stored.tests, stored.symbols)]
    # Keeping the debug symbols does not change a wheel, so a later build may add them. The first ones stay.
    if ours.symbols and not stored.symbols:
        listed = known.files.get(ours.symbols.file) if known else None
        if listed in (None, ours.symbols.sha256):
            archives.append(ours.symbols)
    return [archive for archive in archives if archive]
