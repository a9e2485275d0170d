"""Checks every bundle, and only then hands them all to a store or to index servers."""

from pathlib import Path

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.rule import Candidate, Policy, examine
from kbuild.errors import FailedError, UsageError
from kbuild.host.fleet import fleet_of
from kbuild.model.events import Listener
from kbuild.model.forms import Paths, format_size, parse_size
from kbuild.model.store import DEFAULT_CHANNEL, checked_reason
from kbuild.model.wheel_facts import WheelFacts
from kbuild.publishing.choosing import wheels_to_publish
from kbuild.publishing.report import PublishOptions, PublishReport
from kbuild.publishing.to_store import StoreTarget
from kbuild.wheel.opening import for_each_wheel


class Publisher:
    """Making one checks the options, so that `release` can refuse wrong ones before it builds anything."""

    def __init__(self, options: PublishOptions, notify: Listener, minimum_suite: str = "smoke") -> None:
        if options.repository_url and (options.key or options.public_url or options.channel != DEFAULT_CHANNEL):
            fix = "leave out --key, --channel and --public-url. `kbuild sign` writes attestations to keep elsewhere"
            raise UsageError("an index server takes only wheels", fix=fix)
        if options.index_url and not options.repository_url:
            raise UsageError("--index-url is for an index server", fix="add --repository-url")
        self._options = options
        self._notify = notify
        fleet = fleet_of(options.fleet)
        self.policy = Policy(
            minimum_suite=minimum_suite,
            untested_reason=_reason(options.untested, "--untested"),
            failure_waiver=_reason(options.waive_failures, "--waive-failures"),
            machines=fleet.machines if fleet else {},
        )
        self._max_size = parse_size(options.max_size, "--max-size") if options.max_size else None
        self.store_target = None if options.repository_url else StoreTarget(options, notify)

    def publish(self, wheels: Paths) -> PublishReport:
        options = self._options
        by_name: dict[str, Candidate] = {}
        for candidate in for_each_wheel(wheels_to_publish(wheels, self._notify), self._examine, self._notify):
            if by_name.setdefault(candidate.entry.file, candidate).entry.sha256 != candidate.entry.sha256:
                raise FailedError(f"two different files are named {candidate.entry.file}", fix="publish one of them")
        candidates = list(by_name.values())
        if self.store_target:
            published = self.store_target.publish(candidates, self.policy.failure_waiver, options.dry_run)
        else:
            from kbuild.publishing.to_servers import to_servers

            published = to_servers(candidates, options, self._notify)
        return PublishReport(dry_run=options.dry_run, wheels=tuple(published))

    def _examine(self, path: Path, facts: WheelFacts) -> Candidate:
        candidate = examine(Bundle.open(path, self._notify), facts, self.policy, self._notify)
        if self._max_size is not None and facts.size > self._max_size:
            message = f"{path.name} has {format_size(facts.size)}, and --max-size is {format_size(self._max_size)}"
            raise FailedError(message, fix="`kbuild inspect` shows what takes the space")
        return candidate


def _reason(given: str | None, option: str) -> str:
    return "" if given is None else checked_reason(given, option)
