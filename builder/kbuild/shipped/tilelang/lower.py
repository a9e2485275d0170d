"""Lowers the kernels that a recipe names to CUDA, with no GPU, so that they can become torch operators."""

import functools
import importlib
import os
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import tilelang
import torch
from tilelang import tvm

from .describe import describe
from .device import fake_device
from .forks import Forks, Unsupported, Work, watch_reads

Task = dict[str, Any]


def import_factory(reference: str, sources: Path) -> Any:
    """`reference` is FILE.py:NAME or MODULE:NAME."""
    module, _, name = reference.rpartition(":")
    sys.path.append(str(sources))
    if module.endswith(".py"):
        root = (sources / module).parent
        while (root / "__init__.py").is_file() and root != sources:
            root = root.parent
        sys.path.insert(0, str(root))
        parts = (sources / module).relative_to(root).with_suffix("").parts
        # A package's __init__.py would load the library that is yet to be built, so an empty module replaces it.
        for depth in range(1, len(parts)):
            package = ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(root.joinpath(*parts[:depth]))]
            sys.modules[package.__name__] = package
        module = ".".join(parts)
        sys.modules.pop(module, None)
    return getattr(importlib.import_module(module), name)


def convert_argument(value: Any) -> Any:
    """TOML has neither tuples nor dtypes, so a recipe gives them as lists and as names such as "torch.float16"."""
    if isinstance(value, list):
        return tuple(map(convert_argument, value))
    if isinstance(value, str) and value.startswith(("torch.", "T.")):
        module, _, name = value.partition(".")
        return getattr(torch if module == "torch" else tilelang.language, name, value)
    return value


def target_of(task: Task) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": f"sm_{task['arch']}"})


def trace(task: Task, sources: Path) -> tuple[Any, Any]:
    """Return the factory, and the prim_func that it gives for the task's arguments."""
    fake_device(task)
    with target_of(task):
        function = factory = import_factory(task["factory"], sources)
        factory = getattr(factory, "jit_impl", factory)  # This skips @autotune, because the set is the configuration.
        if not isinstance(factory, tvm.tirx.PrimFunc):
            args = {name: convert_argument(value) for name, value in task["args"].items()}
            function = getattr(factory, "get_tir", factory)(**args)
    if not isinstance(function, tvm.tirx.PrimFunc):
        raise Unsupported(f"the factory returns {type(function).__name__}, not a prim_func")
    return factory, function


def try_factory(task: Task, sources: Path) -> None:
    trace(task, sources)


def lower(task: Task, sources: Path) -> dict[str, Any]:
    factory, function = trace(task, sources)
    with target_of(task) as target:
        attrs = dict(function.attrs)
        given = {**dict(attrs.get("tilelang_pass_configs", {})), **(getattr(factory, "pass_configs", None) or {})}
        configs = {getattr(key, "value", key): value for key, value in given.items()}
        with tvm.transform.PassContext(opt_level=3, config=configs):
            artifact = tilelang.lower(function, target=target)

    choices: list[Any] = [task["outputs"], getattr(factory, "out_idx", None), attrs.get("tilelang_out_idx"), []]
    outputs = next(choice for choice in choices if choice is not None)
    positions = [outputs] if isinstance(outputs, int) else list(map(int, outputs))
    flags = ["--use_fast_math"] if configs.get("tl.enable_fast_math") else []
    own_flags = (attrs.get("tilelang_compile_flags"), getattr(factory, "compile_flags", None))
    for listed in filter(None, (configs.get("tl.device_compile_flags"), *own_flags)):
        flags += shlex.split(listed if isinstance(listed, str) else " ".join(map(str, listed)))
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    described = describe(function, artifact, positions, checks_assumptions=task["checks_assumptions"])
    return {**described, "flags": flags}


def answer(task: Task, sources: Path) -> dict[str, Any]:
    """Return the lowered kernel, with the project's files that were read for it."""
    opened = watch_reads()
    lowered = lower(task, sources)
    read = [os.path.relpath(path, sources) for path in opened if path.is_relative_to(sources)]
    return {"lowered": lowered, "read": sorted(read)}


def main(request: dict[str, Any], forks: Forks) -> None:
    sources = Path(request["sources"])
    tasks = list(enumerate(task | {"checks_assumptions": request["checks_assumptions"]} for task in request["tasks"]))
    # Calling a factory takes a small part of the time of lowering it, and shows most mistakes.
    forks.run([Work(f"traced{index}", index, functools.partial(try_factory, task, sources)) for index, task in tasks])
    forks.run([Work(str(index), index, functools.partial(answer, task, sources)) for index, task in tasks], report=True)
