"""The `kbuild store` commands look after a store. With `key`, a command signs the change that it makes."""

import math

from kbuild.errors import UsageError
from kbuild.model.arch import plain_spelling
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike, Paths, Words, as_list, split
from kbuild.model.store import DEFAULT_CHANNEL, checked_channel, checked_reason
from kbuild.store.check import CheckReport, check_store
from kbuild.store.choose import checked_public_url, open_store
from kbuild.store.failures import record_failures
from kbuild.store.listing import StoreReport, list_wheels
from kbuild.store.promotion import promote
from kbuild.store.releases import find_release
from kbuild.store.removal import RemovalReport, Retention, delete, prune
from kbuild.store.signed_state import StateSigner
from kbuild.store.upkeep import catalogs_to_change, roll_back, sign_catalogs, yank


def store_list(
    name: str | None = None,
    *,
    store: PathLike | None = None,
    channel: str | None = None,
    trust: Paths = (),
    notify: Listener = ignore,
) -> StoreReport:
    """List the wheels of every channel, unless one is named. With `trust`, say which of them those keys signed."""
    keys = None
    if as_list(trust):
        from kbuild.formats.signing import TrustedKeys

        keys = TrustedKeys(as_list(trust))
    return list_wheels(open_store(store, None, notify), name, channel, keys)


def store_check(
    *, store: PathLike | None = None, rebuild: bool = False, public_url: str | None = None, notify: Listener = ignore
) -> CheckReport:
    """`rebuild` writes the catalogs and the pages again. It never changes a wheel or its hash."""
    from kbuild.bundles.evidence import tested_architecture  # The other commands need not load the readers of wheels.

    opened = open_store(store, None, notify)
    return check_store(opened, rebuild or bool(public_url), checked_public_url(public_url), tested_architecture)


def store_yank(
    name: str,
    version: str | None = None,
    *,
    reason: str | None = None,
    undo: bool = False,
    sm: Words = (),
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    key: PathLike | None = None,
    notify: Listener = ignore,
) -> StoreReport:
    """Stop offering a release. Its files stay, and an exact pin still gets them."""
    if reason is not None:
        if undo:
            raise UsageError("--undo takes no reason", fix="leave one of them out")
        reason = checked_reason(reason, "--reason")
    elif not undo:
        reason = "no reason was given"
    opened = open_store(store, key, notify)
    return yank(opened, find_release(opened, channel, name, version), set(map(plain_spelling, split(sm))), reason)


def store_record_failure(wheels: Paths, *, store: PathLike | None = None, notify: Listener = ignore) -> StoreReport:
    """Record the failing receipts beside published wheels, in every channel that has those wheels."""
    from kbuild.publishing.failures import failed_wheels

    return record_failures(open_store(store, None, notify), failed_wheels(wheels, notify))


def store_rollback(
    name: str,
    version: str | None = None,
    *,
    reason: str | None = None,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    key: PathLike | None = None,
    dry_run: bool = False,
    notify: Listener = ignore,
) -> StoreReport:
    """Make a version the newest that a channel offers, by yanking every later one."""
    if reason is not None:
        reason = checked_reason(reason, "--reason")
    opened = open_store(store, key, notify)
    return roll_back(opened, find_release(opened, channel, name, version), reason, dry_run)


def store_promote(
    name: str,
    version: str | None = None,
    *,
    source: str,
    channel: str = DEFAULT_CHANNEL,
    keep: bool = False,
    store: PathLike | None = None,
    key: PathLike | None = None,
    notify: Listener = ignore,
) -> StoreReport:
    """Move a release out of the channel `source`, with its receipts and signatures. Yanked wheels stay behind."""
    if checked_channel(channel) == source:
        raise UsageError(f"the release is in {channel} already", fix="name another channel with --to")
    opened = open_store(store, key, notify)
    return promote(opened, find_release(opened, source, name, version), channel, keep)


def store_delete(
    name: str,
    version: str | None = None,
    *,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    key: PathLike | None = None,
    dry_run: bool = False,
    notify: Listener = ignore,
) -> RemovalReport:
    """Remove one version's files from one channel. Its names can never be published with other bytes."""
    opened = open_store(store, key, notify)
    return delete(opened, find_release(opened, channel, name, version, or_deleted=True), dry_run)


def store_prune(
    name: str | None = None,
    *,
    keep: int | None = None,
    older_than: float | None = None,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    key: PathLike | None = None,
    dry_run: bool = False,
    notify: Listener = ignore,
) -> RemovalReport:
    """Delete the versions that are neither among the newest `keep`, nor younger than `older_than` days."""
    if keep is None and older_than is None:
        raise UsageError("nothing says which versions to keep", fix="give --keep N, --older-than DAYS or both")
    if keep is not None and keep < 1:
        raise UsageError("--keep must be at least 1", fix="`kbuild store delete` removes the last version")
    if older_than is not None and not 0 <= older_than < math.inf:
        raise UsageError(f"{older_than} is not a number of days", where="--older-than", fix="give one such as 30")
    opened = open_store(store, key, notify)
    return prune(opened, catalogs_to_change(opened, channel, name), Retention(keep, older_than), dry_run)


def store_sign(
    name: str | None = None,
    *,
    key: PathLike,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    dry_run: bool = False,
    notify: Listener = ignore,
) -> StoreReport:
    """Sign which wheels a channel lists and which are yanked, including the changes that were made without a key."""
    from kbuild.formats.signing import SigningKey

    opened = open_store(store, None, notify)
    signer = StateSigner(opened.storage, SigningKey(key))
    return sign_catalogs(opened, catalogs_to_change(opened, channel, name), signer, dry_run)
