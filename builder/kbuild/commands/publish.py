"""`kbuild publish` checks wheels and their receipts, and then sends them to a store or to index servers."""

from collections.abc import Sequence

from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike, Paths
from kbuild.model.store import DEFAULT_CHANNEL
from kbuild.publishing.publisher import Publisher
from kbuild.publishing.report import PublishOptions, PublishReport


def publish(
    wheels: Paths,
    *,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    untested: str | None = None,
    waive_failures: str | None = None,
    fleet: PathLike | None = None,
    key: PathLike | None = None,
    max_size: str | None = None,
    public_url: str | None = None,
    repository_url: str | Sequence[str] = (),
    index_url: str | Sequence[str] = (),
    dry_run: bool = False,
    notify: Listener = ignore,
) -> PublishReport:
    """Raise FailedError if any wheel is refused. After an interruption, the same call finishes the job."""
    options = PublishOptions(
        store, channel, untested, key, max_size, public_url, repository_url, index_url, dry_run, waive_failures, fleet
    )
    return Publisher(options, notify).publish(wheels)
