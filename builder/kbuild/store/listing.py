"""Lists the wheels in a store."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec import Struct
from packaging.utils import canonicalize_name
from packaging.version import Version

from kbuild.formats.provenance import envelope_describes
from kbuild.model.receipt import FailedRun
from kbuild.model.store import ATTESTATION_SUFFIX, Catalog, Entry, checked_channel, checked_requirement
from kbuild.store.catalogs import Store

if TYPE_CHECKING:
    from kbuild.formats.signing import TrustedKeys


class Listed(Struct, frozen=True, kw_only=True):
    channel: str
    name: str
    version: str
    variant: str
    file: str
    sha256: str
    size: int
    published_at: str
    untested: tuple[str, ...]
    untested_reason: str
    signed: bool  # The store holds an attestation of these bytes. Only a trusted key can tell who made it.
    trusted: bool | None = None  # A trusted key signed it. This is None if no key was given.
    yanked: str | None
    failures: tuple[FailedRun, ...] = ()  # They stand, or were waived.


class StoreReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    store: str
    wheels: tuple[Listed, ...]
    dry_run: bool = False


def list_wheels(store: Store, name: str | None, channel: str | None, keys: "TrustedKeys | None") -> StoreReport:
    wanted = checked_requirement(name) if name else None
    wheels: list[tuple[Catalog, Entry]] = []
    for catalog in store.catalogs(channel and checked_channel(channel)):
        if wanted is None or canonicalize_name(wanted.name) == catalog.name:
            for entry in sorted(catalog.listed, key=lambda entry: Version(entry.version), reverse=True):
                if wanted is None or wanted.specifier.contains(entry.version, prereleases=True):
                    wheels.append((catalog, entry))
    return _report(store, wheels, keys)


def report_of(store: Store, catalog: Catalog, entries: Iterable[Entry]) -> StoreReport:
    return _report(store, [(catalog, entry) for entry in entries], None)


def _report(store: Store, wheels: list[tuple[Catalog, Entry]], keys: "TrustedKeys | None") -> StoreReport:
    with ThreadPoolExecutor(8) as pool:
        listed = tuple(pool.map(lambda wheel: _listed(store, wheel[0], wheel[1], keys), wheels))
    return StoreReport(store=store.storage.location, wheels=listed)


def _listed(store: Store, catalog: Catalog, entry: Entry, keys: "TrustedKeys | None") -> Listed:
    attestations = store.files_beside(catalog, entry, ATTESTATION_SUFFIX)
    return Listed(
        channel=catalog.channel,
        name=catalog.name,
        version=entry.version,
        variant=entry.variant,
        file=entry.file,
        sha256=entry.sha256,
        size=entry.size,
        published_at=entry.published_at,
        untested=entry.untested,
        untested_reason=entry.untested_reason,
        signed=any(envelope_describes(data, entry.file, entry.sha256) for data in attestations),
        trusted=keys.objection(attestations, entry.file, entry.sha256) is None if keys else None,
        yanked=entry.yanked,
        failures=entry.shown_failures,
    )
