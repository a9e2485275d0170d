"""`kbuild test` installs a wheel in a throwaway environment, runs a suite on a GPU, and writes a receipt."""

import os
from collections.abc import Sequence
from pathlib import Path

from kbuild.bundles.bundle import Bundle
from kbuild.cluster.tasks import connected
from kbuild.errors import UsageError
from kbuild.model.arch import checked_nvidia_gpu
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import Paths
from kbuild.testing.rig import TestOptions
from kbuild.testing.run import TestReport, run_tests, suite_name
from kbuild.testing.sanitizer import sanitizer_named
from kbuild.testing.several import TestsReport, test_bundles
from kbuild.wheel.opening import wheel_paths


def test(
    wheel: str | os.PathLike[str],
    *,
    suite: str = "smoke",
    python: str | os.PathLike[str] | None = None,
    fresh_torch: bool = False,
    timeout: int | None = None,
    sm: str | int | None = None,
    sanitize: str | None = None,
    pytest_args: Sequence[str] = (),
    ray: str | None = None,
    notify: Listener = ignore,
) -> TestReport:
    """Test a wheel that kbuild built. If none of it could be run, raise CannotCheckError and write no receipt."""
    options = _options(suite, python, fresh_torch, timeout, sm, sanitize, pytest_args)
    bundle = Bundle.open(Path(wheel).absolute(), notify)
    with connected(ray, notify) as cluster:
        return run_tests(bundle, options, cluster, notify)


def test_each(
    wheels: Paths,
    *,
    suite: str = "smoke",
    python: str | os.PathLike[str] | None = None,
    fresh_torch: bool = False,
    timeout: int | None = None,
    sm: str | int | None = None,
    sanitize: str | None = None,
    for_release: bool = False,
    pytest_args: Sequence[str] = (),
    ray: str | None = None,
    notify: Listener = ignore,
) -> TestsReport:
    """Test those of these wheels, or of the wheels in these folders, that fit this machine. At least one must.

    With `for_release`, each one also runs under the sanitizers that its recipe requires.
    """
    if for_release and (sanitize or pytest_args or suite_name(suite) == "cpu"):
        raise UsageError(
            "--for-release runs whole suites on a GPU", fix="leave out --sanitize, --suite cpu and what follows --"
        )
    options = _options(suite, python, fresh_torch, timeout, sm, sanitize, pytest_args)
    bundles = [Bundle.open(path.absolute(), notify) for path in dict.fromkeys(wheel_paths(wheels))]
    with connected(ray, notify) as cluster:
        return test_bundles(bundles, options, for_release, cluster, notify)


def _options(
    suite: str,
    python: str | os.PathLike[str] | None,
    fresh_torch: bool,
    timeout: int | None,
    sm: str | int | None,
    sanitize: str | None,
    pytest_args: Sequence[str],
) -> TestOptions:
    if sanitize and suite_name(suite) == "cpu":
        raise UsageError("a sanitizer checks kernels, and the cpu suite runs none", fix="choose another --suite")
    return TestOptions(
        suite=suite_name(suite),
        pythons=(os.fspath(python),) if python else (),
        gpu=checked_nvidia_gpu(sm),
        fresh_torch=fresh_torch,
        timeout=timeout,
        sanitizer=sanitizer_named(sanitize) if sanitize else None,
        pytest_args=tuple(pytest_args),
    )
