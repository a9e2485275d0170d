"""Tests each of several wheels that fits this machine, and runs the sanitizers that a wheel's recipe requires."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from kbuild.bundles.bundle import Bundle
from kbuild.cluster.tasks import Cluster
from kbuild.errors import CannotCheckError, KbuildError, explained
from kbuild.model.events import Listener, Notice
from kbuild.testing.remote import require_node
from kbuild.testing.rig import TestOptions, require_fit
from kbuild.testing.run import TestReport, run_tests


class NotTested(Struct, frozen=True, kw_only=True):
    wheel: str
    kind: str  # This is "unfit" for a wheel that is for another machine, and otherwise the kind of the error.
    message: str
    fix: str = ""
    output: str = ""


class TestsReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    tests: tuple[TestReport, ...]
    not_tested: tuple[NotTested, ...]


def test_bundles(
    bundles: Sequence[Bundle], options: TestOptions, for_release: bool, cluster: Cluster | None, notify: Listener
) -> TestsReport:
    """A wheel whose test breaks down is listed, and does not stop the others."""
    reports: list[TestReport] = []
    not_tested = []
    for bundle in bundles:
        name = bundle.path.name
        fits = False
        try:
            if cluster:
                require_node(cluster, bundle.manifest, options)
            else:
                require_fit(bundle.manifest, options)
            fits = True
            notify(Notice(f"testing {name}"))
            for one in _runs(bundle, options, for_release):
                reports.append(run_tests(bundle, one, cluster, notify))
        except (KbuildError, OSError) as raised:
            error = explained(raised)
            kind = "unfit" if isinstance(error, CannotCheckError) and not fits else error.kind
            not_tested.append(
                NotTested(wheel=name, kind=kind, message=error.message, fix=error.fix, output=error.output)
            )
    if all(found.kind == "unfit" for found in not_tested) and not reports:
        reasons = "\n".join(f"{found.wheel}: {found.message}" for found in not_tested)
        raise CannotCheckError("none of the wheels can be tested here", fix=not_tested[0].fix, output=reasons)
    return TestsReport(tests=tuple(reports), not_tested=tuple(not_tested))


def _runs(bundle: Bundle, options: TestOptions, for_release: bool) -> Iterator[TestOptions]:
    yield options
    for tool in bundle.manifest.recipe.tests.sanitize if for_release else ():
        yield structs.replace(options, suite="smoke", sanitizer=tool)
