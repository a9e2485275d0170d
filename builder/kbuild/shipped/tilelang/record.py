"""Notes each factory call that succeeds in this process, for `kbuild record`. It imports nothing before TileLang does.

Each line of a file in the folder $KBUILD_RECORD_TO has the form of `Recorded` in `kbuild.model.tilelang`.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


def describe_call(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    from .calls import Call, Indescribable, arguments_text, is_autotuned

    call = Call.of(factory, args, kwargs)
    described = {"module": call.module, "name": call.name}
    if is_autotuned(factory):
        return {**described, "problem": "it is autotuned"}
    name = exported_name(factory)
    if name is None:
        return {**described, "problem": "it cannot be imported by name, so the list must call the code that makes it"}
    imports = {f"from {call.module} import {name}"}

    def name_of(module: str, qualified: str) -> str:
        if module == "__main__":
            raise Indescribable(f"{qualified} is defined in the program itself")
        if module == "torch":
            imports.add("import torch")
            return f"torch.{qualified}"
        if module == "tilelang.language":
            imports.add("import tilelang.language as T")
            return f"T.{qualified}"
        imports.add(f"from {module} import {qualified.partition('.')[0]}")
        return qualified

    try:
        texts = [arguments_text(call.positional, call.named, name_of)]
        texts += [f"{operand}={operand_text(value, name_of)}" for operand, value in call.operands.items()]
    except Indescribable as error:
        return {**described, "problem": str(error)}
    return {**described, "imports": sorted(imports), "line": f"{name}({', '.join(filter(None, texts))})"}


def exported_name(factory: Any) -> str | None:
    """Return the factory's name in its module, where another decorator such as functools.cache may wrap it."""
    for name, value in list(factory.func.orig_func.__globals__.items()):
        if value is factory or (callable(value) and getattr(value, "__dict__", {}).get("__wrapped__") is factory):
            return str(name)
    return None


def operand_text(value: Any, name_of: Any) -> str:
    """A tensor on the meta device has a shape and strides, and needs neither memory nor a GPU."""
    import torch

    from .calls import value_text

    if not isinstance(value, torch.Tensor):
        return value_text(value, name_of)
    dtype = value_text(value.dtype, name_of)
    return f"torch.empty_strided({tuple(value.shape)}, {value.stride()}, dtype={dtype}, device='meta')"


def observe(factory_class: Any, method: str) -> None:
    original = getattr(factory_class, method)

    def observed(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(factory, *args, **kwargs)
        if "__return_compile_arguments" not in kwargs and is_new(factory, args, kwargs):
            # A process may be killed or may fork, so nothing is kept in a buffer.
            with Path(os.environ["KBUILD_RECORD_TO"], f"{os.getpid()}.jsonl").open("a") as file:
                file.write(json.dumps(describe_call(factory, args, kwargs)) + "\n")
        return result

    setattr(factory_class, method, observed)


def is_new(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """TileLang's own key tells which sizes of a tensor are compiled into the kernel."""
    seen = factory.__dict__.setdefault("_kbuild_recorded", set())
    named = {name: value for name, value in kwargs.items() if name != "__tune_params"}
    key = repr(factory.func.parse_args(*args, **named | kwargs.get("__tune_params", {}))[0])
    if key in seen:
        return False
    seen.add(key)
    return True


class ImportHook:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "tilelang.jit" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                observe(module.JITImpl, "__call__")
                observe(module.JITImpl, "compile")

            spec.loader.exec_module = exec_module
        return spec


def install() -> None:
    """kbuild's sitecustomize module calls this. It hides any that the environment has, so that one is run here."""
    sys.meta_path.insert(0, ImportHook)
    others = [folder for folder in sys.path if folder != str(Path(__file__).parents[1])]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
