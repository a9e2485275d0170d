"""kbuild turns CUDA kernel sources into wheels that a team can trust.

Each function is one command. It sends progress events to `notify`, and returns a typed report.
"""

import importlib
from typing import TYPE_CHECKING

from kbuild.errors import CannotCheckError, FailedError, KbuildError, UsageError
from kbuild.version import __version__

if TYPE_CHECKING:
    from kbuild.commands.benchmark import benchmark
    from kbuild.commands.build import build
    from kbuild.commands.cache import cache_usage, prune_cache
    from kbuild.commands.compile import compile
    from kbuild.commands.develop import develop
    from kbuild.commands.diff import diff
    from kbuild.commands.doctor import doctor
    from kbuild.commands.export import export
    from kbuild.commands.fleet import fleet
    from kbuild.commands.image import image
    from kbuild.commands.init import init
    from kbuild.commands.inspect import inspect
    from kbuild.commands.install import install
    from kbuild.commands.lock import lock
    from kbuild.commands.plan import plan
    from kbuild.commands.plan_pipeline import plan_pipeline
    from kbuild.commands.publish import publish
    from kbuild.commands.record import record
    from kbuild.commands.release import release
    from kbuild.commands.reproduce import reproduce
    from kbuild.commands.select import select
    from kbuild.commands.shell import shell
    from kbuild.commands.sign import sign
    from kbuild.commands.store import (
        store_check,
        store_delete,
        store_list,
        store_promote,
        store_prune,
        store_record_failure,
        store_rollback,
        store_sign,
        store_yank,
    )
    from kbuild.commands.test import test, test_each
    from kbuild.commands.verify import verify
    from kbuild.commands.why import why

__all__ = [
    "CannotCheckError", "FailedError", "KbuildError", "UsageError", "__version__", "benchmark", "build", "cache_usage",
    "compile", "develop", "diff", "doctor", "export", "fleet", "image", "init", "inspect", "install", "lock", "plan",
    "plan_pipeline", "prune_cache", "publish", "record", "release", "reproduce", "select", "shell", "sign",
    "store_check", "store_delete", "store_list", "store_promote", "store_prune", "store_record_failure",
    "store_rollback", "store_sign", "store_yank", "test", "test_each", "verify", "why",
]  # fmt: skip
_MODULE_OF = {"plan_pipeline": "plan_pipeline", "prune_cache": "cache"}


def __getattr__(name: str) -> object:
    # Each function is imported on first use, so that a command starts without loading the others.
    if name not in __all__:
        raise AttributeError(f"module 'kbuild' has no attribute '{name}'")
    module = _MODULE_OF.get(name, name.partition("_")[0])
    return getattr(importlib.import_module(f"kbuild.commands.{module}"), name)
