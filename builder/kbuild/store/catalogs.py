"""A store's catalogs, changed by compare-and-swap, and all that is derived from them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from kbuild.errors import CannotCheckError, FailedError, UsageError
from kbuild.formats import documents, html
from kbuild.model.store import (
    CLAIM_SUFFIX,
    ENTRY_SUFFIX,
    PAGE_FILE,
    ROOT_FILE,
    STORE_VERSION,
    Catalog,
    Claim,
    Entry,
    Root,
    refuse_respelling,
)
from kbuild.store import indexes, page
from kbuild.store.backend import Backend, Stored, attempts, checked
from kbuild.system.files import sha256_bytes

T = TypeVar("T")
REBUILD = "run `kbuild store check --rebuild`"
Render = Callable[[], bytes]


class NoStoreError(UsageError):
    pass


class DamagedError(FailedError):
    pass


class _Version(msgspec.Struct):
    schema_version: int


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.writes = 0
        self._last: dict[str, tuple[bytes, Any]] = {}  # A catalog is read again for each page, and seldom differs.

    def root(self) -> Root:
        if (root := self.document(ROOT_FILE, Root)) is None:
            fix = "check --store. The first `kbuild publish` makes one"
            raise NoStoreError(f"there is no kbuild store at {self.backend.location}", fix=fix)
        return root

    def catalog(self, channel: str, name: str) -> Catalog:
        empty = Catalog(channel=channel, name=name)
        return structs.replace(self.document(empty.key, Catalog) or empty, channel=channel, name=name)

    def catalogs(self, channel: str | None = None, damaged: list[DamagedError] | None = None) -> list[Catalog]:
        """With a list for `damaged`, those go there, so that one project's trouble does not stop the others."""

        def read(pair: tuple[str, str]) -> Catalog | None:
            try:
                return self.catalog(*pair)
            except DamagedError as error:
                if damaged is None:
                    raise
                damaged.append(error)
            return None

        projects = self.root().projects
        pairs = [(each, name) for each in sorted(projects) if channel in (None, each) for name in projects[each]]
        with ThreadPoolExecutor(8) as pool:
            return [catalog for catalog in pool.map(read, pairs) if catalog]

    def document(self, key: str, kind: type[T]) -> T | None:
        stored = self.backend.read(key)
        if stored and self._last.get(key, (None,))[0] != stored.data:
            self._last[key] = stored.data, self._decode(stored.data, key, kind)
        return self._last[key][1] if stored else None

    def _decode(self, data: bytes, key: str, kind: type[T]) -> T:
        where = self.backend.url + key
        try:
            # Unlike a manifest it is written back, which would lose what is not known.
            if (version := msgspec.json.decode(data, type=_Version).schema_version) > STORE_VERSION:
                message = f"the store has format version {version}, and this kbuild knows {STORE_VERSION}"
                raise CannotCheckError(message, where=where, fix="upgrade kbuild")
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            fix = "remove it, and publish that wheel again" if kind is Claim else f"check --store, or {REBUILD}"
            raise DamagedError(f"the store's {key} is damaged: {error}", where=where, fix=fix) from None

    def settle(self, key: str, wanted: Callable[[Stored | None], bytes]) -> bytes:
        """Until the file is what `wanted` makes of it. It is asked again after a write, since that may be stale."""
        for _ in attempts(200, 0.01, 1):
            stored = self.backend.read(key)
            data = wanted(stored)
            if stored and stored.data == data:
                return data
            self.writes += self.backend.swap(key, data, stored)
        raise FailedError(f"{key} keeps changing", where=self.backend.location, fix="run this again when it is quieter")

    def create(self, key: str, data: bytes, listed: str | None = None) -> bytes:
        """Never over another's, unless that no longer has its `listed` sha256. Returns what is there now."""
        return self.settle(key, lambda old: old.data if old and listed in (None, sha256_bytes(old.data)) else data)

    def change(self, key: str, empty: T, edit: Callable[[T], T]) -> T:
        """`edit` must leave alone what it has done already."""

        def wanted(stored: Stored | None) -> bytes:
            before = self._decode(stored.data, key, type(empty)) if stored else empty
            after = edit(before)
            return stored.data if stored and after == before else documents.encode(after)

        return self._decode(self.settle(key, wanted), key, type(empty))

    def register(self, channel: str, name: str, public_url: str | None = None) -> None:
        """Makes the store if there is none."""
        if self.document(ROOT_FILE, Root) is None:
            self.refuse_foreign_page()
            self.backend.prove()

        def edit(root: Root) -> Root:
            projects = root.projects | {channel: tuple(sorted({*root.projects.get(channel, ()), name}))}
            url = root.public_url if public_url is None else public_url
            return structs.replace(root, projects=projects, location=self.backend.location, public_url=url)

        self.change(ROOT_FILE, Root(schema_version=STORE_VERSION), edit)

    def refuse_foreign_page(self) -> None:
        if (stored := self.backend.read(PAGE_FILE)) and html.MARK.encode() not in stored.data:
            message = f"{self.backend.location} is no kbuild store, and has an {PAGE_FILE} of its own"
            raise UsageError(message, where="--store", fix="name an empty folder or prefix")

    def admit(self, catalog: Catalog, entry: Entry) -> None:
        """Raises unless the wheel may join the catalog."""
        self._refuse_other_bytes(catalog, entry)
        for other in (other for other in catalog.wheels if other.variant == entry.variant):
            refuse_respelling(entry.file, other.file, catalog.channel)
        # Writing to a catalog that was lost would write over the records that it can be made from, yanks and all.
        traces: dict[str, Callable[[tuple[Entry, ...]], bool]] = {
            catalog.key_of(entry) + ENTRY_SUFFIX: lambda wheels: any(each.file == entry.file for each in wheels),
            f"{catalog.index_of(entry.variant)}{catalog.name}/index.html": bool,
        }
        for key, knows in traces.items():
            # The catalog is read again last, since another publisher may have just made both.
            if (
                not knows(catalog.wheels)
                and self.backend.read(key)
                and not knows(self.catalog(catalog.channel, catalog.name).wheels)
            ):
                raise DamagedError(f"the store's {catalog.key} has lost wheels", fix=REBUILD)

    def _refuse_other_bytes(self, catalog: Catalog, entry: Entry) -> None:
        claim = self.document(catalog.key_of(entry) + CLAIM_SUFFIX, Claim)
        taken = [each.sha256 for each in catalog.wheels if each.file == entry.file] + ([claim.sha256] if claim else [])
        if other := next((each for each in taken if each != entry.sha256), None):
            raise FailedError(
                f"{catalog.channel} already has other bytes under the name {entry.file}",
                fix="raise the version: what was published is never replaced. `kbuild diff` shows what changed",
                output=f"stored  {other}\nthese   {entry.sha256}",
            )

    def claim(self, catalog: Catalog, entry: Entry) -> None:
        """Large files cannot be written on a condition. After this, whoever writes that name writes these bytes."""
        claim = Claim(schema_version=STORE_VERSION, sha256=entry.sha256)
        self.create(catalog.key_of(entry) + CLAIM_SUFFIX, documents.encode(claim))
        self._refuse_other_bytes(catalog, entry)

    def put(self, key: str, chunks: Callable[[], Iterable[bytes]], sha256: str, size: int) -> None:
        """Upload unless it is there, and read it back."""
        name = key.rpartition("/")[2]
        if self.backend.sha256(key) == sha256:
            return
        changed = FailedError(f"{name} is not the file that was checked", fix="see what changed it, and start again")
        self.backend.upload(key, checked(chunks(), sha256, size, changed), size)
        self.writes += 1
        if self.backend.sha256(key) != sha256:
            fix = "nothing was listed. Check the store's health, and run this again"
            raise FailedError(f"{name} came back from the store with other bytes", where=self.backend.location, fix=fix)

    def commit(self, catalog: Catalog, edit: Callable[[dict[str, Entry]], Iterable[Entry]]) -> Catalog:
        """`edit` gives the entries to add or replace, from those that are there. The indexes follow."""
        touched: set[str] = set()

        def edited(before: Catalog) -> Catalog:
            changed = list(edit({entry.file: entry for entry in before.wheels}))
            touched.update(entry.file for entry in changed)
            return before.with_entries(changed)

        after = self.change(catalog.key, structs.replace(catalog, wheels=()), edited)
        self.refresh([*self.derived(after, touched), self.page()])
        return after

    def refresh(self, files: Iterable[tuple[str, Render]]) -> None:
        for key, render in files:
            self.settle(key, lambda _: render())  # noqa: B023

    def derived(self, catalog: Catalog, files: Collection[str], *, fresh: bool = True) -> Iterator[tuple[str, Render]]:
        """What depends on these wheels. With `fresh`, each is made from the catalog as it is by then."""

        def current() -> Catalog:
            return self.catalog(catalog.channel, catalog.name) if fresh else catalog

        def record(file: str) -> Render:
            return lambda: documents.encode(_only(current(), file))

        def project_page(variant: str) -> Render:
            return lambda: indexes.project_page(current(), variant)

        def root_page(variant: str) -> Render:
            return lambda: indexes.root_page(self.catalogs(catalog.channel, []), variant)

        entries = [entry for entry in catalog.wheels if entry.file in files]
        yield from ((catalog.key_of(entry) + ENTRY_SUFFIX, record(entry.file)) for entry in entries)
        for variant in sorted({entry.variant for entry in entries}):
            yield f"{catalog.index_of(variant)}{catalog.name}/index.html", project_page(variant)
            yield f"{catalog.index_of(variant)}index.html", root_page(variant)

    def page(self) -> tuple[str, Render]:
        return PAGE_FILE, lambda: page.render(self.root(), self.catalogs(None, []))


def _only(catalog: Catalog, file: str) -> Catalog:
    """Kept beside each wheel, so that a lost catalog can be made again."""
    return structs.replace(catalog, wheels=tuple(entry for entry in catalog.wheels if entry.file == file))
