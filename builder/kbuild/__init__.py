"""kbuild turns CUDA kernel sources into wheels that a team can trust.

Each function takes a request, sends progress events to `notify`, and returns a typed report.
"""

import importlib
from typing import TYPE_CHECKING

from kbuild.errors import CannotCheckError, FailedError, KbuildError, UsageError
from kbuild.version import __version__

if TYPE_CHECKING:
    from kbuild.stages.build import build
    from kbuild.stages.cache import cache_usage, prune_cache
    from kbuild.stages.compile import compile
    from kbuild.stages.diff import diff
    from kbuild.stages.doctor import doctor
    from kbuild.stages.export import export
    from kbuild.stages.image import image
    from kbuild.stages.init import init
    from kbuild.stages.inspect import inspect
    from kbuild.stages.install import install
    from kbuild.stages.lock import lock
    from kbuild.stages.pipelines import plan_pipeline
    from kbuild.stages.plan import plan
    from kbuild.stages.publish import publish
    from kbuild.stages.release import release
    from kbuild.stages.reproduce import reproduce
    from kbuild.stages.select import select
    from kbuild.stages.shell import shell
    from kbuild.stages.sign import sign
    from kbuild.stages.store import store_check, store_list, store_promote, store_yank
    from kbuild.stages.testing import test
    from kbuild.stages.verify import verify

__all__ = [
    "CannotCheckError", "FailedError", "KbuildError", "UsageError", "__version__", "build", "cache_usage",
    "compile", "diff", "doctor", "export", "image", "init", "inspect", "install", "lock", "plan", "plan_pipeline",
    "prune_cache", "publish", "release", "reproduce", "select", "shell", "sign", "store_check", "store_list",
    "store_promote", "store_yank", "test", "verify",
]  # fmt: skip
_STAGE_OF = {"plan_pipeline": "pipelines", "prune_cache": "cache", "test": "testing"}


def __getattr__(name: str) -> object:
    # Imported on first use, so that each command pays only for its own stage.
    if name not in __all__:
        raise AttributeError(f"module 'kbuild' has no attribute '{name}'")
    return getattr(importlib.import_module(f"kbuild.stages.{_STAGE_OF.get(name, name.partition('_')[0])}"), name)
