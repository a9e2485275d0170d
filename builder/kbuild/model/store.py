"""The store's documents and its layout."""

import contextlib
import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Struct, structs
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from kbuild.errors import FailedError, UsageError
from kbuild.model.binaries import Image
from kbuild.model.forms import CudaVersion, FileName, Sha256, form
from kbuild.model.recipe import Arch

STORE_VERSION = 1
ROOT_FILE, PAGE_FILE = "kbuild-store.json", "index.html"
CLAIM_SUFFIX, ENTRY_SUFFIX, METADATA_SUFFIX = ".claim.json", ".entry.json", ".metadata"
ATTESTATION_SUFFIX = ".intoto.jsonl"
DEFAULT_CHANNEL = "stable"
CHANNEL_PATTERN = r"[a-z0-9][a-z0-9_-]{0,63}"
_LONGEST_REASON = 1000

# Keys are made of these, so none of them can lead out of a store.
Channel = Annotated[str, form(CHANNEL_PATTERN, "a channel")]
Name = Annotated[str, form(r"[a-z0-9][a-z0-9-]*", "a normalised project name")]
Variant = Annotated[str, form(r"\w[\w.-]*/\w[\w.-]*/\w[\w.-]*", "a variant")]


class Root(Struct, frozen=True, kw_only=True):
    """It lists the projects, because a web server cannot."""

    schema_version: int
    location: str = ""  # As the last writer reached it.
    public_url: str = ""  # Where it is served over HTTP.
    projects: dict[Channel, tuple[Name, ...]] = {}


class Claim(Struct, frozen=True, kw_only=True):
    schema_version: int
    sha256: Sha256


class Needs(Struct, frozen=True, kw_only=True):
    """Enough of a wheel to judge it for a machine without reading it."""

    python: str
    torch: str
    cuda: CudaVersion
    glibc: str | None
    code: tuple[Image, ...]


class Entry(Struct, frozen=True, kw_only=True):
    file: FileName
    sha256: Sha256
    size: int
    version: FileName  # Less kbuild's label.
    variant: Variant
    families: tuple[str, ...]
    needs: Needs
    tested: dict[Arch, str]  # Each architecture in it, with the GPU that it passed on, or nothing.
    untested_reason: str = ""
    commit: str | None = None
    published_at: str
    files: dict[FileName, Sha256]  # Those beside it.
    yanked: str | None = None  # Why.
    promoted_to: Channel | None = None  # It has left this channel. Its files stay, for those who link to them.

    def __post_init__(self) -> None:
        parse_wheel_filename(self.file)
        Version(self.version)
        # The name is what gets signed, so a pin on the version must hold for the name too.
        if not self.labelled_version.startswith(self.version + ("." if "+" in self.version else "+")):
            raise ValueError(f"{self.file} is not of version {self.version}")
        if self.file + METADATA_SUFFIX not in self.files:
            raise ValueError(f"{self.file} has no metadata file")

    @property
    def untested(self) -> list[str]:
        return [f"sm_{arch}" for arch, gpu in self.tested.items() if not gpu]

    @property
    def labelled_version(self) -> str:
        return self.file.split("-")[1]

    @property
    def signed(self) -> bool:
        return any(name.endswith(ATTESTATION_SUFFIX) for name in self.files)


def merged(old: Entry | None, new: Entry) -> Entry:
    """The same wheel once more. It can only gain receipts and signatures."""
    tested = {arch: (old and old.tested.get(arch)) or gpu for arch, gpu in new.tested.items()}
    reason = "" if all(tested.values()) else (old and old.untested_reason) or new.untested_reason
    files = dict(sorted(((old.files if old else {}) | new.files).items()))
    return structs.replace(old or new, tested=tested, untested_reason=reason, files=files)


class Catalog(Struct, frozen=True, kw_only=True):
    """One project in one channel. Writing it is what publishes a wheel, and every index is made from it."""

    schema_version: int = STORE_VERSION
    channel: Channel
    name: Name
    wheels: tuple[Entry, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.channel}/{self.name}/catalog.json"

    @property
    def listed(self) -> list[Entry]:
        return [entry for entry in self.wheels if entry.promoted_to is None]

    def with_entries(self, entries: Iterable[Entry]) -> "Catalog":
        """They replace those of their names."""
        by_name = {entry.file: entry for entry in (*self.wheels, *entries)}
        return structs.replace(self, wheels=tuple(by_name[name] for name in sorted(by_name)))

    def key_of(self, entry: Entry, file: str = "") -> str:
        return f"{self.channel}/{self.name}/{entry.version}/{entry.variant}/{file or entry.file}"

    def index_of(self, variant: str) -> str:
        """The underscore keeps it apart from every project."""
        return f"{self.channel}/_simple/{variant}/"


def refuse_respelling(file: str, other: str, where: str) -> None:
    """To installers 1.0 and 1.0.0 are one version, and they differ on which file they take."""
    with contextlib.suppress(ValueError):
        if file != other and parse_wheel_filename(file) == parse_wheel_filename(other):
            raise FailedError(
                f"{where} already has {other}, which installers cannot tell from {file}", fix="raise the version"
            )


def checked_channel(channel: str) -> str:
    if not re.fullmatch(CHANNEL_PATTERN, channel):
        raise UsageError(f"'{channel}' cannot name a channel", fix="use lower-case letters, digits, - and _")
    return channel


def checked_reason(reason: str, where: str) -> str:
    if not reason.strip() or len(reason) > _LONGEST_REASON or re.search("[\x00\ud800-\udfff]", reason):
        raise UsageError(
            "the reason cannot be used", where=where, fix=f"give 1 to {_LONGEST_REASON} characters of text"
        )
    return reason.strip()


def project_name(text: str) -> str:
    return str(canonicalize_name(text))
