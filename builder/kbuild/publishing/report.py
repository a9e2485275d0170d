"""The options that `publish` takes, and the report that it returns."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from kbuild.model.forms import PathLike
from kbuild.model.receipt import FailedRun

# "updated" means that the wheel was already there, and that a receipt, a signature or an unfinished step was added.
Action = Literal["published", "updated", "unchanged"]


class PublishOptions(Struct, frozen=True):
    store: PathLike | None
    channel: str
    untested: str | None
    key: PathLike | None
    max_size: str | None
    public_url: str | None
    repository_url: str | Sequence[str]
    index_url: str | Sequence[str]
    dry_run: bool
    waive_failures: str | None = None
    fleet: PathLike | None = None


class Published(Struct, frozen=True, kw_only=True):
    file: str
    sha256: str
    action: Action  # In a dry run, this is what would be done.
    url: str
    index_url: str
    untested: tuple[str, ...]
    signed: bool
    failures: tuple[FailedRun, ...] = ()  # These were waived.


class PublishReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    dry_run: bool
    wheels: tuple[Published, ...]
