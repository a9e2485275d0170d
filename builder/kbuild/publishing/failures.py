"""Gathers the failures that were found in wheels after they were published."""

from packaging.utils import parse_wheel_filename

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.evidence import read_runs, standing_failures
from kbuild.errors import UsageError
from kbuild.model.events import Listener
from kbuild.model.forms import Paths
from kbuild.model.receipt import FailedRun
from kbuild.store.failures import FailedWheel
from kbuild.wheel.opening import wheel_paths


def failed_wheels(wheels: Paths, notify: Listener) -> list[FailedWheel]:
    found = []
    for path in wheel_paths(wheels):
        bundle = Bundle.open(path, notify)
        if runs := standing_failures(read_runs(bundle, notify)):
            failures = tuple(FailedRun.of(run.receipt) for run in runs)
            receipts = {run.lasting_name: run.data for run in runs}
            project = parse_wheel_filename(bundle.manifest.wheel.file)[0]
            found.append(FailedWheel(project, bundle.manifest.wheel, failures, receipts))
    if not found:
        fix = "run `kbuild test WHEEL` where it fails, which writes one"
        raise UsageError("no receipt of a failure lies beside these wheels", fix=fix)
    return found
