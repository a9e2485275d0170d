"""Lowers TileLang kernels with no GPU: `lower.py REQUEST.json PROCESSES`.

Each task gets a forked process, so that its result depends neither on the order nor on the others.
"""

import functools
import importlib
import json
import os
import shlex
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import tilelang
import torch
from describe import Unsupported, describe
from tilelang import tvm
from tilelang.carver.arch.driver import cuda_driver

Task = dict[str, Any]
_RESERVED_FOR_EACH_BLOCK = 1024


def pretend(task: Task) -> None:
    """Factories ask torch or TileLang's driver module, and both get the recipe's answers."""
    major, minor = divmod(int(task["arch"].rstrip("af")), 10)
    per_multiprocessor = task["shared_memory"] + _RESERVED_FOR_EACH_BLOCK
    device = SimpleNamespace(
        name=f"NVIDIA sm_{major}{minor}",
        major=major,
        minor=minor,
        multi_processor_count=task["sm_count"],
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=task["shared_memory"],
        shared_memory_per_multiprocessor=per_multiprocessor,
        warp_size=32,
    )
    attributes = {1: 1024, 12: 65536, 16: task["sm_count"], 81: per_multiprocessor, 97: task["shared_memory"]}
    torch.cuda.get_device_properties = cuda_driver.get_cuda_device_properties = lambda *_, **__: device
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.get_device_name = lambda *_, **__: device.name
    torch.cuda.current_device = lambda: 0
    for module in (cuda_driver, tilelang.carver.arch.driver):
        module.get_device_attribute = lambda attr, device_id=0: attributes.get(attr, 0)
        module.get_cuda_device_properties = torch.cuda.get_device_properties


def find_factory(text: str, sources: Path) -> Any:
    place, _, name = text.rpartition(":")
    sys.path.append(str(sources))
    if place.endswith(".py"):
        path = sources / place
        parts, folder = [path.stem], path.parent
        while (folder / "__init__.py").is_file() and folder != sources:
            parts, folder = [folder.name, *parts], folder.parent
        sys.path.insert(0, str(folder))
        # A package's __init__.py would load the library that is yet to be built, so it is not run.
        for depth in range(1, len(parts)):
            package = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(folder.joinpath(*parts[:depth]))]
        place = ".".join(parts)
        sys.modules.pop(place, None)
    return getattr(importlib.import_module(place), name)


def argument(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(argument, value))
    owner, dot, name = value.partition(".") if isinstance(value, str) else ("", "", "")
    modules = {"torch": torch, "T": tilelang.language}
    return getattr(modules[owner], name, value) if dot and owner in modules else value


def lower(task: Task, sources: Path) -> dict[str, Any]:
    pretend(task)
    target = tvm.target.Target({"kind": "cuda", "arch": f"sm_{task['arch']}"})
    with target:
        factory = find_factory(task["factory"], sources)
        factory = getattr(factory, "jit_impl", factory)  # Under @autotune, where the set gives the configuration.
        args = {name: argument(value) for name, value in task["args"].items()}
        plain = isinstance(factory, tvm.tirx.PrimFunc)
        function = factory if plain else getattr(factory, "get_tir", factory)(**args)
        if not isinstance(function, tvm.tirx.PrimFunc):
            raise Unsupported(f"the factory returns {type(function).__name__}, not a prim_func")
        attrs = dict(function.attrs)
        given = {**dict(attrs.get("tilelang_pass_configs", {})), **(getattr(factory, "pass_configs", None) or {})}
        configs = {getattr(key, "value", key): value for key, value in given.items()}
        with tvm.transform.PassContext(opt_level=3, config=configs):
            artifact = tilelang.lower(function, target=target)
    outputs: tuple[Any, ...] = (task["outputs"], getattr(factory, "out_idx", None), attrs.get("tilelang_out_idx"), [])
    chosen = next(each for each in outputs if each is not None)
    lists = (attrs.get("tilelang_compile_flags"), getattr(factory, "compile_flags", None))
    flags = ["--use_fast_math"] if configs.get("tl.enable_fast_math") else []
    for each in filter(None, (configs.get("tl.device_compile_flags"), *lists)):
        flags += shlex.split(each if isinstance(each, str) else " ".join(map(str, each)))
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    positions = [chosen] if isinstance(chosen, int) else [*map(int, chosen)]
    return {**describe(function, artifact, positions), "flags": flags}


def run(task: Task, sources: Path, result: Path) -> None:
    opened: set[str] = set()
    sys.addaudithook(lambda event, args: opened.add(str(args[0])) if event == "open" else None)
    try:
        answer: dict[str, Any] = {"lowered": lower(task, sources)}
    except Unsupported as error:
        answer = {"error": str(error)}
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(f"{sources}/")]
        words = "".join(traceback.format_list(frames) + traceback.format_exception_only(type(error), error))
        answer = {"error": "", "output": words}
    read = [os.path.relpath(path, sources) for path in opened if Path(path).absolute().is_relative_to(sources)]
    result.write_text(json.dumps(answer | {"read": sorted(read)}))


def in_processes(jobs: list[Callable[[], None]], most: int) -> None:
    running = 0
    for job in jobs:
        if running == most:
            os.wait()
            running -= 1
        if os.fork() == 0:
            try:
                job()
            finally:
                os._exit(0)
        running += 1
    for _ in range(running):
        os.wait()


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text())
    if tilelang.__version__.partition("+")[0] != request["version"]:
        sys.exit(f"kbuild lowers with tilelang {request['version']}, and this is {tilelang.__version__}")
    sources, results = Path(request["sources"]), Path(request["results"])
    os.chdir(sources)
    jobs = [functools.partial(run, task, sources, results / f"{at}.json") for at, task in enumerate(request["tasks"])]
    in_processes([*jobs], int(sys.argv[2]))


if __name__ == "__main__":
    main()
