"""The documents that a store keeps, and the keys under which it keeps them."""

import contextlib
import functools
import re
import time
from collections.abc import Iterable
from typing import Annotated

from msgspec import UNSET, Struct, UnsetType, structs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kbuild.errors import FailedError, UsageError
from kbuild.model.arch import ARCH_PATTERN, JIT, arch_name
from kbuild.model.binaries import Image
from kbuild.model.cells import Profile, profile_of_variant
from kbuild.model.forms import CudaVersion, FileName, Sha256, form
from kbuild.model.receipt import FailedRun, GpuCode, merged_failures

STORE_VERSION = 1
ROOT_FILE = "kbuild-store.json"
PAGE_FILE = "index.html"
CLAIM_SUFFIX = ".claim.json"
ENTRY_SUFFIX = ".entry.json"
METADATA_SUFFIX = ".metadata"
ATTESTATION_SUFFIX = ".intoto.jsonl"  # This is signed provenance.
ENVELOPE_SUFFIX = ".dsse.json"  # This is a signed test result, or the signed state of a catalog.
DEFAULT_CHANNEL = "stable"
CHANNEL_PATTERN = r"[a-z0-9][a-z0-9_-]{0,63}"
_LONGEST_REASON = 1000

# Keys are made of these parts. Their patterns keep a key from leading out of the store.
Channel = Annotated[str, form(CHANNEL_PATTERN, "a channel")]
Name = Annotated[str, form(r"[a-z0-9][a-z0-9-]*", "a normalised project name")]
Variant = Annotated[str, form(r"\w[\w.-]*/\w[\w.-]*/\w[\w.-]*", "a variant")]


class Root(Struct, frozen=True, kw_only=True):
    """The root file lists the projects, because a web server cannot list a folder."""

    schema_version: int
    location: str = ""  # The last writer reached the store at this address.
    public_url: str = ""  # The store is served over HTTP at this address.
    projects: dict[Channel, tuple[Name, ...]] = {}
    revisions: dict[str, int] = {}  # Each catalog's key maps to its last revision, which shows if an older one returns.

    def with_revision(self, catalog_key: str, revision: int) -> "Root":
        revisions = sorted((self.revisions | {catalog_key: revision}).items())
        return structs.replace(self, revisions={key: number for key, number in revisions if number})

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(channel, name) for channel in sorted(self.projects) for name in self.projects[channel]]


class Claim(Struct, frozen=True, kw_only=True):
    schema_version: int
    sha256: Sha256


TestedArch = Annotated[str, form(f"{ARCH_PATTERN}|{JIT}", "an architecture")]


class Needs(Struct, frozen=True, kw_only=True):
    """What a wheel needs of a machine, so that `select` does not have to read the wheel."""

    python: str
    torch: str  # This is a version specifier, or empty for a wheel without torch.
    cuda: CudaVersion
    glibc: str | None
    code: tuple[Image, ...]


class Entry(Struct, frozen=True, kw_only=True):
    file: FileName
    sha256: Sha256
    size: int
    version: FileName  # This leaves out kbuild's label.
    variant: Variant
    families: tuple[str, ...]
    needs: Needs
    tested: dict[TestedArch, str]  # Each architecture maps to the GPU that it passed on, or to "" if it is untested.
    untested_reason: str = ""
    commit: str | None = None
    published_at: str
    files: dict[FileName, Sha256]  # These files are stored beside the wheel.
    yanked: str | None = None  # A yanked wheel has the reason here.
    promoted_to: Channel | None = None  # The wheel has left this channel, but its files stay so that links work.
    revision: int | UnsetType = UNSET  # This grows with each change of the entry. kbuild 0.1.0 wrote none.
    failures: tuple[FailedRun, ...] | UnsetType = UNSET  # Their receipts are among the files.

    def __post_init__(self) -> None:
        _parsed_name(self.file)
        Version(self.version)
        # The name is what gets signed, so a pin on the version must hold for the name too.
        if not self.labelled_version.startswith(self.version + ("." if "+" in self.version else "+")):
            raise ValueError(f"{self.file} is not of version {self.version}")
        if self.file + METADATA_SUFFIX not in self.files:
            raise ValueError(f"{self.file} has no metadata file")

    @property
    def untested(self) -> tuple[str, ...]:
        return tuple(arch_name(arch) for arch, gpu in self.tested.items() if not gpu)

    @property
    def standing_failures(self) -> list[FailedRun]:
        return [failure for failure in self.failures or () if failure.stands]

    @property
    def shown_failures(self) -> tuple[FailedRun, ...]:
        """These stand, or were waived. A failure that a later pass cleared is of no concern to users."""
        return tuple(failure for failure in self.failures or () if not failure.passed_at)

    @property
    def profile(self) -> Profile:
        return profile_of_variant(self.variant)

    @property
    def labelled_version(self) -> str:
        return self.file.split("-")[1]

    @property
    def signed(self) -> bool:
        return bool(self.files_ending(ATTESTATION_SUFFIX))

    @property
    def code(self) -> GpuCode:
        """The code that needs receipts. Only `tested` names the architectures that a bundled library adds."""
        own = GpuCode.of(self.needs.code)
        return GpuCode([*own.sass, *(arch for arch in self.tested if arch not in (*own.ptx, JIT))], own.ptx)

    def files_ending(self, suffix: str) -> list[str]:
        return [name for name in self.files if name.endswith(suffix)]

    def refuse_other_bytes(self, stored_sha256: str, where: str) -> None:
        if stored_sha256 != self.sha256:
            message = f"{where} already has other bytes under the name {self.file}"
            fix = "raise the version, because a published file is never replaced. `kbuild diff` shows what changed"
            raise FailedError(message, fix=fix, output=f"stored  {stored_sha256}\nthese   {self.sha256}")


class Deleted(Struct, frozen=True, kw_only=True):
    """What a catalog keeps of a deleted wheel, so that neither other bytes nor an older catalog can take its place."""

    file: FileName
    sha256: Sha256
    version: FileName
    variant: Variant
    purged: bool = False  # Its files are gone. Until they are, it cannot be published again.
    revision: int = 0


Item = Entry | Deleted


def next_revision(last: int) -> int:
    """A revision is a time in milliseconds, so that a store that was restored from a backup uses none of them twice."""
    return max(last + 1, time.time_ns() // 1_000_000)


def supersedes(recorded: Item, current: Item) -> bool:
    """Tell whether the record beside a wheel is later than the catalog's item. If neither is later, a yank wins."""
    if (recorded.revision or 0) != (current.revision or 0):
        return (recorded.revision or 0) > (current.revision or 0)
    if isinstance(recorded, Entry) and isinstance(current, Entry):
        return recorded.yanked is not None and current.yanked is None
    return isinstance(recorded, Deleted) and isinstance(current, Entry)


def merged(old: Entry | None, new: Entry) -> Entry:
    """Combine two entries of one wheel. Publishing it again can only add receipts, failures and signatures."""
    old = old or new
    tested = {arch: old.tested.get(arch) or gpu for arch, gpu in new.tested.items()}
    reason = "" if all(tested.values()) else old.untested_reason or new.untested_reason
    files = dict(sorted((old.files | new.files).items()))
    failures = merged_failures([*(old.failures or ()), *(new.failures or ())])
    return structs.replace(old, tested=tested, untested_reason=reason, files=files, failures=failures or UNSET)


class Catalog(Struct, frozen=True, kw_only=True):
    """A catalog lists one project in one channel. Writing it publishes a wheel, and every index is made from it."""

    schema_version: int = STORE_VERSION
    channel: Channel
    name: Name
    wheels: tuple[Entry, ...] = ()
    deleted: tuple[Deleted, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.channel}/{self.name}/catalog.json"

    @property
    def listed(self) -> list[Entry]:
        return [entry for entry in self.wheels if entry.promoted_to is None]

    @property
    def offered(self) -> list[Entry]:
        return [entry for entry in self.listed if entry.yanked is None]

    @property
    def items(self) -> dict[str, Item]:
        """Map each file name that the catalog has ever had to its entry, or to the record of its deletion."""
        return {entry.file: entry for entry in self.wheels} | {deleted.file: deleted for deleted in self.deleted}

    @property
    def revision(self) -> int:
        return max((item.revision or 0 for item in self.items.values()), default=0)

    def entry(self, file: str) -> Entry | None:
        return next((entry for entry in self.wheels if entry.file == file), None)

    def with_items(self, items: Iterable[Item]) -> "Catalog":
        """Add the items, each in place of any item for the same file."""
        by_name = self.items | {item.file: item for item in items}
        ordered = [by_name[name] for name in sorted(by_name)]
        return structs.replace(
            self,
            wheels=tuple(item for item in ordered if isinstance(item, Entry)),
            deleted=tuple(item for item in ordered if isinstance(item, Deleted)),
        )

    def emptied(self) -> "Catalog":
        return Catalog(channel=self.channel, name=self.name)

    def key_of(self, entry: Item, file: str = "") -> str:
        return f"{self.channel}/{self.name}/{entry.version}/{entry.variant}/{file or entry.file}"

    def index_of(self, variant: str) -> str:
        """Return the folder of a variant's index. No project's name can start with the underscore."""
        return f"{self.channel}/_simple/{variant}/"

    def page_of(self, variant: str) -> str:
        return f"{self.index_of(variant)}{self.name}/index.html"


@functools.lru_cache(maxsize=1 << 16)
def _parsed_name(file: str) -> object:
    return parse_wheel_filename(file)


def refuse_respelling(file: str, other: str, where: str) -> None:
    """Installers take 1.0 and 1.0.0 for one version, and they disagree about which of the two files to use."""
    with contextlib.suppress(ValueError):
        if file != other and _parsed_name(file) == _parsed_name(other):
            message = f"{where} already has {other}, which installers cannot tell from {file}"
            raise FailedError(message, fix="raise the version")


def checked_channel(channel: str) -> str:
    if not re.fullmatch(CHANNEL_PATTERN, channel):
        raise UsageError(f"'{channel}' cannot name a channel", fix="use lower-case letters, digits, - and _")
    return channel


def checked_reason(reason: str, where: str) -> str:
    if not reason.strip() or len(reason) > _LONGEST_REASON or re.search("[\x00\ud800-\udfff]", reason):
        fix = f"give 1 to {_LONGEST_REASON} characters of text"
        raise UsageError("the reason cannot be used", where=where, fix=fix)
    return reason.strip()


def checked_requirement(text: str) -> Requirement:
    with contextlib.suppress(InvalidRequirement):
        requirement = Requirement(text)
        if not requirement.url and not requirement.marker:
            return requirement
    raise UsageError(f"'{text}' is not a project's name", fix="give NAME, NAME==1.2 or 'NAME>=1,<2'")
