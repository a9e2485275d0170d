"""`kbuild diff` shows what a new wheel lost or gained, and where it asks more of a machine than the old one."""

from kbuild.checks.diff import DiffReport, compare
from kbuild.errors import UsageError
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike
from kbuild.wheel.opening import wheel_paths


def diff(old: PathLike, new: PathLike, *, notify: Listener = ignore) -> DiffReport:
    """Compare two wheels. The report's `lost` is true if the new one can break what worked with the old one."""
    paths = wheel_paths([old, new])
    if len(paths) != 2:
        raise UsageError("diff takes two wheels, and a folder held more", fix="name the files")
    return compare(paths[0], paths[1], notify)
