"""Finds the wheel of an earlier release that a new wheel replaces, and downloads it."""

from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kbuild.errors import FailedError, UsageError, suggestion
from kbuild.model.manifest import MANIFEST_SUFFIX, Manifest
from kbuild.model.store import DEFAULT_CHANNEL, ROOT_FILE, Catalog, Entry, Root, checked_channel
from kbuild.model.versions import numbers
from kbuild.store.catalogs import Store
from kbuild.system.files import sha256_file


def require_channel(store: Store, channel: str, *, may_be_new: str = DEFAULT_CHANNEL) -> None:
    """A mistyped channel would look like a first release, which has nothing to be compared with."""
    root = store.document(ROOT_FILE, Root)
    known = {*(root.projects if root else ()), may_be_new, DEFAULT_CHANNEL}
    if checked_channel(channel) not in known:
        raise UsageError(
            f"the store has no channel {channel}", where="--against", fix=suggestion(channel, sorted(known))
        )


def earlier_wheels(store: Store, channel: str, manifest: Manifest) -> Catalog:
    """Return the channel's catalog, with only the offered wheels that are older than the manifest's."""
    catalog = Catalog(channel=channel, name=parse_wheel_filename(manifest.wheel.file)[0])
    root = store.document(ROOT_FILE, Root)
    if root is None or (channel, catalog.name) not in root.pairs:
        return catalog
    version = Version(manifest.base_version)
    offered = [
        entry for entry in store.catalog(channel, catalog.name).offered if entry.profile == manifest.cell.profile
    ]
    return catalog.with_items(entry for entry in offered if Version(entry.version) < version)


def is_same_kind(entry: Entry, manifest: Manifest) -> bool:
    """Tell whether the two wheels are for the same variant and the same Python."""
    return entry.variant == manifest.cell.variant and _pythons(entry.file) == _pythons(manifest.wheel.file)


def predecessor(earlier: Catalog, manifest: Manifest) -> Entry | None:
    """Prefer a wheel of the same kind. After a move to another CUDA or torch, take the nearest for the same GPUs."""
    cell = manifest.cell

    def serves_the_same_gpus(entry: Entry) -> bool:
        shares_a_family = entry.families == cell.families or not set(entry.families).isdisjoint(cell.families)
        return shares_a_family and entry.variant.split("/")[1] == f"linux-{cell.cpu}"

    def rank(entry: Entry) -> tuple[object, ...]:
        shared_labels = set(entry.labelled_version.partition("+")[2].split(".")) & set(cell.local_version.split("."))
        return (
            is_same_kind(entry, manifest),
            Version(entry.version),
            entry.families == cell.families,
            _pythons(entry.file) == _pythons(manifest.wheel.file),
            len(shared_labels),
            numbers(entry.variant.removeprefix("torch")),
            entry.file,
        )

    return max(filter(serves_the_same_gpus, earlier.wheels), key=rank, default=None)


def _pythons(file: str) -> set[tuple[str, str]]:
    return {(tag.interpreter, tag.abi) for tag in parse_wheel_filename(file)[3]}


def download(store: Store, catalog: Catalog, entry: Entry, folder: Path) -> Path:
    """Download a wheel with its manifest, and check both against the catalog."""
    manifest = entry.file + MANIFEST_SUFFIX
    hashes = {name: sha256 for name, sha256 in entry.files.items() if name == manifest} | {entry.file: entry.sha256}
    fix = "`kbuild store check` shows the damage"
    for name, sha256 in hashes.items():
        key = catalog.key_of(entry, name)
        try:
            with (folder / name).open("wb") as file:
                file.writelines(store.storage.stream(key))
        except FileNotFoundError:
            raise FailedError(f"the store has lost {key}", fix=fix) from None
        if sha256_file(folder / name) != sha256:
            raise FailedError(f"the store's {key} is not the file that its catalog lists", fix=fix)
    return folder / entry.file
