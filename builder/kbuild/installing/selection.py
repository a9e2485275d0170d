"""Chooses the stored wheel that fits a machine. This reads one catalog and no wheel."""

import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from packaging.version import Version

from kbuild.installing.fitting import Kind, Target, is_usable, kinds_of
from kbuild.installing.source import Source
from kbuild.model.cells import Profile
from kbuild.model.events import Listener, Notice
from kbuild.model.fleet import Fit, Status
from kbuild.model.store import Entry
from kbuild.model.versions import numbers

_MOST_MACHINES_WITH_EVERY_REASON = 20  # Finding every reason takes a check of each kind of wheel on each machine.


class Choice(Struct, frozen=True, kw_only=True):
    file: str
    sha256: str
    index_url: str
    url: str
    version: str
    status: Status  # This is "native" or "jit".
    requirement: str  # This line pins the wheel by hash, for use with `index_url`.
    yanked: str | None
    untested: tuple[str, ...]  # These architectures were published with no passing receipt.
    untested_reason: str
    tested_here: bool  # The code that this machine loads has a passing receipt.
    unchecked: tuple[str, ...]  # The machine's description leaves out these keys.
    signature_checked: bool = False
    unsigned_claims: tuple[str, ...] = ()  # The store says these things of the wheel, and no trusted key signed them.


class Rejection(Struct, frozen=True, kw_only=True, gc=False):
    file: str
    reasons: tuple[str, ...]


class PinFile(Struct, frozen=True, kw_only=True):
    machines: tuple[str, ...]
    text: str
    path: str | None = None  # This is None if the text was not written to a file.


class SelectReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    machines: dict[str, Choice | None]
    rejected: dict[str, tuple[Rejection, ...]]  # For each machine that no wheel fits, this lists every wheel.
    unknown: tuple[str, ...] = ()  # For these machines, some wheel could not be checked.
    pins: tuple[PinFile, ...] = ()  # These are the requirements files, or the lines for uv, if they were asked for.


class _Pick(Struct, frozen=True):
    rank: tuple[Any, ...]
    entry: Entry
    kind: Kind


class Selector:
    def __init__(self, source: Source, notify: Listener, profile: Profile = "release") -> None:
        self._source = source
        self._profile = profile
        self._notify = notify
        self._specifier = source.wanted.specifier
        self._version: Callable[[str], Version] = functools.cache(Version)
        self._entries = sorted(source.catalog.listed, key=lambda entry: self._version(entry.version), reverse=True)
        self._kinds = kinds_of(self._entries)
        self._exclusions = {entry.file: self._exclusion(entry) for entry in self._entries}
        self._vouched: dict[str, tuple[Entry, tuple[str, ...]]] = {}
        self._candidates = functools.cache(self._best_of_each_kind)
        self._rejections = functools.cache(self._reject)

    def choose(self, targets: dict[str, Target], *, prefer_one: bool = False) -> SelectReport:
        """With `prefer_one`, all targets get one wheel, if one fits them all and is no worse than their worst."""
        best = self._vouched_picks(set(targets.values()), prefer_one)
        chosen: dict[str, Choice | None] = dict.fromkeys(targets)
        is_brief = list(best.values()).count(None) > _MOST_MACHINES_WITH_EVERY_REASON
        rejected = {}
        unknown = []
        remarks: dict[Notice, list[str]] = {}
        for name, target in targets.items():
            if pick := best[target]:
                chosen[name] = self._choice(pick, target)
                for remark in self._remarks(pick, target):
                    remarks.setdefault(remark, []).append(name)
                continue
            fits = [kind.brief_fits(target) if is_brief else kind.fits(target) for kind in self._kinds]
            rejected[name] = self._rejections(tuple(map(_misfits, fits)), target.every_family)
            if any(fit.status == "unknown" for of_kind in fits for fit in of_kind):
                unknown.append(name)
        for remark, names in remarks.items():
            self._notify(Notice(f"{', '.join(names)}: {remark.text}", warning=remark.warning))
        return SelectReport(machines=chosen, rejected=rejected, unknown=tuple(unknown))

    def _vouched_picks(self, targets: set[Target], prefer_one: bool) -> dict[Target, _Pick | None]:
        """Only the signatures of chosen wheels are read. If they withdraw a test result, the choice is made again."""
        while True:
            best = {target: self._best(target) for target in targets}
            if prefer_one:
                best |= self._shared({target: pick for target, pick in best.items() if pick})
            picked = {pick.entry.file: pick.entry for pick in best.values() if pick}
            new = [entry for file, entry in picked.items() if file not in self._vouched]
            self._vouched |= {entry.file: self._source.vouched(entry) for entry in new}
            if all(self._believed(entry).tested == entry.tested for entry in new):
                return best

    def _believed(self, entry: Entry) -> Entry:
        return self._vouched[entry.file][0] if entry.file in self._vouched else entry

    def _exclusion(self, entry: Entry) -> str | None:
        if entry.profile != self._profile:
            return f"profile: it is a {entry.profile} build, which only --profile {entry.profile} chooses"
        specifier = self._specifier
        if specifier and not list(specifier.filter([entry.version, entry.labelled_version], prereleases=True)):
            return f"version: it is not {specifier}"
        # As with pip, only an exact pin gets a yanked file.
        pinned = any(clause.operator in ("==", "===") and "*" not in clause.version for clause in specifier)
        return f"yanked: {entry.yanked}" if entry.yanked is not None and not pinned else None

    @functools.cached_property
    def _lacking_families(self) -> dict[str, str]:
        """Map each wheel that does not hold every family of its release to the reason why `--sm all` passes it over."""
        of_release: dict[tuple[str, str], set[str]] = {}
        for entry in self._entries:
            of_release.setdefault((entry.version, entry.variant.rpartition("/")[0]), set()).update(entry.families)
        ever_published = set().union(*of_release.values())
        reasons = {}
        for entry in self._entries:
            # A release that so far has only one family's wheel must not pass for one that has them all.
            is_single = len(entry.families) == 1
            wanted = ever_published if is_single else of_release[entry.version, entry.variant.rpartition("/")[0]]
            if entry.families and (lacking := sorted(wanted.difference(entry.families), key=numbers)):
                reasons[entry.file] = (
                    f"GPU: it lacks the family {', '.join(lacking)}, which `kbuild build --sm all` adds"
                )
        return reasons

    def _objection(self, entry: Entry, every_family: bool) -> str | None:
        return self._exclusions[entry.file] or (self._lacking_families.get(entry.file) if every_family else None)

    def _rank(self, entry: Entry, native: bool, tested: bool) -> tuple[Any, ...]:
        version = self._version(entry.version)
        return (
            entry.yanked is None,
            not version.is_prerelease or bool(self._specifier.prereleases),
            native,
            version,
            tested,
            numbers(entry.variant.removeprefix("torch")),
            numbers(entry.needs.cuda),
            -len(entry.families),
            "manylinux" in entry.file,
            entry.file,
        )

    def _best_of_each_kind(self, every_family: bool) -> list[_Pick]:
        """Return each kind's best wheel with the highest rank that it could reach on any machine, best first."""
        picks = []
        for kind in self._kinds:
            allowed = [entry for entry in kind.entries if not self._objection(entry, every_family)]
            if allowed:
                entry = max(allowed, key=lambda entry: self._rank(entry, True, True))
                picks.append(_Pick(self._rank(entry, True, True), entry, kind))
        return sorted(picks, key=lambda pick: pick.rank, reverse=True)

    def _best(self, target: Target) -> _Pick | None:
        best = None
        for candidate in self._candidates(target.every_family):
            if best and best.rank > candidate.rank:  # No later candidate can do better.
                break
            if candidate.kind.suits(target):
                native = all(fit.status == "native" for fit in candidate.kind.fits(target))
                rank = self._rank(candidate.entry, native, target.has_tested(self._believed(candidate.entry)))
                if best is None or rank > best.rank:
                    best = _Pick(rank, candidate.entry, candidate.kind)
        return best

    def _shared(self, own: dict[Target, _Pick]) -> dict[Target, _Pick]:
        """Return one wheel for all targets, if there is one that is no worse than the worst of their own."""
        if len({pick.entry.file for pick in own.values()}) < 2:
            return {}
        shared = self._best(Target(tuple(machine for target in own for machine in target.machines)))
        if shared is None:
            return {}
        name = f"{self._source.catalog.name}=={shared.entry.version}"
        # The first four parts of a rank say whether a wheel is offered, final and native, and give its version.
        if shared.rank[:4] < min(pick.rank[:4] for pick in own.values()):
            self._notify(Notice(f"{shared.entry.file} fits every machine, but each has a better wheel than {name}"))
            return {}
        if any(pick.rank[:4] > shared.rank[:4] for pick in own.values()):
            self._notify(Notice(f"some machines could have a better wheel, but {name} fits all of them"))
        return dict.fromkeys(own, shared)

    def _reject(self, misfits: tuple[tuple[str, ...], ...], every_family: bool) -> tuple[Rejection, ...]:
        """`misfits` has the reasons for each kind of wheel."""
        reasons = {}
        for kind, of_kind in zip(self._kinds, misfits, strict=True):
            for entry in kind.entries:
                objection = self._objection(entry, every_family)
                reasons[entry.file] = (objection, *of_kind) if objection else of_kind
        return tuple(Rejection(file=entry.file, reasons=reasons[entry.file]) for entry in self._entries)

    def _remarks(self, pick: _Pick, target: Target) -> list[Notice]:
        remarks = []
        best = pick.entry
        version = self._version(best.version)
        for other in self._candidates(target.every_family):
            later = self._version(other.entry.version)
            if later > version and not later.is_prerelease and other.kind.suits(target):
                if any(fit.status == "jit" for fit in other.kind.fits(target)):
                    remarks.append(Notice(f"{later} runs only through PTX, so the native {best.version} is chosen"))
                break
        if version.is_prerelease and not self._specifier.prereleases:
            remarks.append(Notice(f"only a pre-release fits, {best.version}", warning=True))
        if best.yanked is not None:
            remarks.append(Notice(f"{best.file} was yanked: {best.yanked}", warning=True))
        remarks += [Notice(f"{best.file} {failure.summary}", warning=True) for failure in best.shown_failures]
        return remarks

    def _choice(self, pick: _Pick, target: Target) -> Choice:
        source = self._source
        entry, unsigned_claims = self._vouched[pick.entry.file]
        fits = pick.kind.fits(target)
        extras = f"[{','.join(sorted(source.wanted.extras))}]" if source.wanted.extras else ""
        return Choice(
            file=entry.file,
            sha256=entry.sha256,
            index_url=source.base_url + quote(source.catalog.index_of(entry.variant)),
            url=source.base_url + quote(source.catalog.key_of(entry)),
            version=entry.version,
            status="native" if all(fit.status == "native" for fit in fits) else "jit",
            requirement=f"{source.catalog.name}{extras}=={entry.labelled_version} --hash=sha256:{entry.sha256}",
            yanked=entry.yanked,
            untested=entry.untested,
            untested_reason=entry.untested_reason,
            tested_here=target.has_tested(entry),
            unchecked=tuple(key for key in fits[0].unchecked if key != "torch" or entry.needs.torch),
            signature_checked=source.trust.keys is not None,
            unsigned_claims=unsigned_claims,
        )


def _misfits(fits: list[Fit]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason for fit in fits if not is_usable(fit) for reason in fit.reasons))
