"""`kbuild develop` installs the project as an editable package, which is compiled with the locked toolchain."""

import os
import time
from collections.abc import Callable, Mapping

from msgspec import structs

from kbuild.developing.state import (
    DevelopOptions,
    DevelopReport,
    Snapshot,
    State,
    has_changed,
    recall,
    remember,
    snapshot_of,
)
from kbuild.errors import KbuildError, explained
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike, Words, split

_SECONDS_BETWEEN_LOOKS = 0.1


def develop(
    recipe: PathLike | None = None,
    *,
    sm: Words = (),
    cuda: Words = (),
    torch: Words = (),
    python: PathLike | None = None,
    runner: str | None = None,
    profile: str = "release",
    env: Mapping[str, str] | None = None,
    jobs: int | None = None,
    memory: str | None = None,
    watch: Callable[[DevelopReport | KbuildError], bool] | None = None,
    notify: Listener = ignore,
) -> DevelopReport:
    """Install into `python`, or else into the active environment. A build that fails raises an error.

    With `watch`, build again after each change. It is given each report or error, and returns whether to go on.
    """
    options = DevelopOptions(
        recipe=None if recipe is None else os.fspath(recipe),
        sm=tuple(split(sm)),
        cuda=tuple(split(cuda)),
        torch=tuple(split(torch)),
        python=None if python is None else os.fspath(python),
        runner=runner,
        profile=profile,
        env=dict(env or {}),
    )
    snapshot: Snapshot = {}

    def bring_up_to_date() -> DevelopReport:
        if (last := recall(options)) and not has_changed(last.snapshot):
            snapshot.update(last.snapshot)
            return structs.replace(last.report, changed=False, compiled=())
        from kbuild.developing.develop import develop_once  # This loads the whole build system, which is slow.

        report = develop_once(options, jobs, memory, snapshot, notify)
        remember(options, State(report, snapshot))
        return report

    return _watch(bring_up_to_date, snapshot, watch) if watch else bring_up_to_date()


def _watch(
    build: Callable[[], DevelopReport], snapshot: Snapshot, goes_on: Callable[[DevelopReport | KbuildError], bool]
) -> DevelopReport:
    while True:
        result: DevelopReport | KbuildError
        try:
            result = build()
        except (KbuildError, OSError) as error:
            if not snapshot:  # No project was found, so there is nothing to watch.
                raise
            result = explained(error)
        if not goes_on(result):
            if isinstance(result, KbuildError):
                raise result
            return result
        while not has_changed(snapshot):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        time.sleep(_SECONDS_BETWEEN_LOOKS)  # An editor may save in several steps.
        snapshot.update(snapshot_of(snapshot))
