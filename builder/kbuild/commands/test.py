"""`kbuild test` installs a wheel in a throwaway environment, runs a suite on a GPU, and writes a receipt."""

import os
from pathlib import Path

from kbuild.bundles.bundle import Bundle
from kbuild.cluster.tasks import connected
from kbuild.model.arch import checked_nvidia_gpu
from kbuild.model.events import Listener, ignore
from kbuild.testing.rig import TestOptions
from kbuild.testing.run import TestReport, run_tests, suite_name


def test(
    wheel: str | os.PathLike[str],
    *,
    suite: str = "smoke",
    python: str | os.PathLike[str] | None = None,
    fresh_torch: bool = False,
    timeout: int | None = None,
    sm: str | int | None = None,
    ray: str | None = None,
    notify: Listener = ignore,
) -> TestReport:
    """Test a wheel that kbuild built. If none of it could be run, raise CannotCheckError and write no receipt."""
    gpu = checked_nvidia_gpu(sm)
    options = TestOptions(suite_name(suite), (os.fspath(python),) if python else (), gpu, fresh_torch, timeout)
    bundle = Bundle.open(Path(wheel).absolute(), notify)
    with connected(ray, notify) as cluster:
        return run_tests(bundle, options, cluster, notify)
