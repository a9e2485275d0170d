"""Describes a call of a `@tilelang.jit` factory as text, which a build, a wheel and a recording all agree on."""

import dataclasses
import enum
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from tilelang import language

# Given a module and a qualified name in it, this returns the text that stands for that object.
Namer = Callable[[str, str], str]


class Indescribable(Exception):
    """No text would give this value again in another process."""


def full_name(module: str, name: str) -> str:
    return f"{module}.{name}"


def function_of(factory: Any) -> Any:
    """Return the Python function that `@tilelang.jit` decorated."""
    return factory.func.orig_func


def is_autotuned(factory: Any) -> bool:
    function = function_of(factory)
    return hasattr(function.__globals__.get(function.__name__), "jit_impl")


def value_text(value: Any, name_of: Namer = full_name) -> str:
    """Write a value as a Python expression."""
    kind = type(value)
    match value:
        case enum.Enum() if value.name in kind.__members__:
            return f"{name_of(kind.__module__, kind.__qualname__)}.{value.name}"
        case language.dtype():  # It is also a string.
            return f"{name_of('tilelang.language', 'dtype')}({str(value)!r})"
        case torch.dtype():
            return name_of("torch", str(value).removeprefix("torch."))
        case torch.device():
            return f"{name_of('torch', 'device')}({str(value)!r})"
        case None | bool() | str() | bytes():
            return repr(value)
        case numbers.Integral():
            return repr(int(value))
        case float():
            return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
        case tuple() if hasattr(value, "_asdict"):
            return _instance_text(kind, value._asdict(), name_of)
        case tuple():
            items = [value_text(item, name_of) for item in value]
            return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
        case list():
            return f"[{', '.join(value_text(item, name_of) for item in value)}]"
        case dict():
            pairs = [f"{value_text(key, name_of)}: {value_text(item, name_of)}" for key, item in value.items()]
            return f"{{{', '.join(pairs)}}}"
    if inspect.isclass(value) or inspect.isfunction(value):
        if "<" not in value.__qualname__:  # A lambda or a local function can hold values that its name does not show.
            return name_of(value.__module__, value.__qualname__)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return _instance_text(kind, fields, name_of)
    raise Indescribable(f"a value of the type {kind.__name__} cannot be written down")


def _instance_text(kind: type, fields: dict[str, Any], name_of: Namer) -> str:
    return f"{value_text(kind, name_of)}({arguments_text((), fields, name_of)})"


def arguments_text(positional: tuple[Any, ...], named: dict[str, Any], name_of: Namer = full_name) -> str:
    texts = [value_text(value, name_of) for value in positional]
    texts += [f"{name}={value_text(value, name_of)}" for name, value in named.items()]
    return ", ".join(texts)


@dataclasses.dataclass(frozen=True)
class Call:
    """A call in a form that does not depend on which arguments were named, or were left to their defaults."""

    factory: Any
    positional: tuple[Any, ...]  # Only a factory with *args or positional-only parameters has these.
    named: dict[str, Any]
    operands: dict[str, Any]  # A factory in the eager style also takes the kernel's tensors and scalars.

    @staticmethod
    def of(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        parameters = factory.signature.parameters
        # The eager style accepts a value for each T.const under its name, which the signature does not list.
        bound = factory.signature.bind_partial(*args, **{name: kwargs[name] for name in kwargs if name in parameters})
        bound.apply_defaults()
        extra = {name: kwargs[name] for name in sorted(kwargs) if name not in parameters}
        kinds = {parameter.kind for parameter in parameters.values()}
        if kinds & {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}:
            return Call(factory, bound.args, bound.kwargs | extra, {})
        named = {}
        operands = {}
        for name, value in bound.arguments.items():
            if name in factory.func.tensor_args:
                operands[name] = value
            elif parameters[name].kind != inspect.Parameter.VAR_KEYWORD:
                named[name] = value
        return Call(factory, (), named | extra, operands)

    @property
    def module(self) -> str:
        return str(function_of(self.factory).__module__)

    @property
    def name(self) -> str:
        return str(function_of(self.factory).__qualname__)

    @property
    def text(self) -> str:
        """A factory that is defined inside a function also depends on the variables that it takes from there."""
        function = function_of(self.factory)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        try:
            values = {name: cell.cell_contents for name, cell in cells}
        except ValueError:
            raise Indescribable("it uses a variable of the enclosing function that has no value yet") from None
        captured = arguments_text((), values)
        name = full_name(self.module, self.name) + (f"[{captured}]" if captured else "")
        return f"{name}({arguments_text(self.positional, self.named)})"

    @property
    def key(self) -> str:
        """The text with the decorator's options, since one function may be decorated in several ways."""
        factory = self.factory
        configs = {str(getattr(key, "value", key)): value for key, value in (factory.pass_configs or {}).items()}
        return f"{self.text} {value_text([factory.out_idx, sorted(configs.items()), factory.compile_flags])}"

    def measure(self, operand: str, kind: str, axis: int) -> int | None:
        """Return one size or stride of a tensor. `kind` is "shape" or "stride"."""
        tensor = self.operands.get(operand)
        if not isinstance(tensor, torch.Tensor) or axis >= tensor.dim():
            return None
        return int(tensor.size(axis) if kind == "shape" else tensor.stride(axis))
