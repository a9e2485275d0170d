"""Reads from TileLang's IR what a binding must check, and how the kernels are launched.

TileLang's own C launcher is not used. It lets every kernel start before the one ahead of it has ended, and it
drops loops and conditions around a launch.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilelang
from tilelang import tvm

tir = tvm.tirx

_OPERATORS = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "rem", "FloorDiv": "//", "FloorMod": "%", "Min": "min",
    "Max": "max", "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "And": "and", "Or": "or",
}  # fmt: skip
_CALLS = {"shift_left": "<<", "shift_right": ">>", "bitwise_and": "&", "bitwise_or": "|", "if_then_else": "if"}
_DTYPES = {"float8_e4m3": "float8_e4m3fn", "float4_e2m1fnx2": "float4_e2m1fn_x2"}
_TENSOR_MAPS = {"__tvm_tensormap_create_tiled": "tiled", "__tvm_tensormap_create_im2col": "im2col"}
# Choosing the device is the binding's job, and the L2 policy is a hint that would outlast the call.
_PASSED_OVER = re.compile(r"__tvm_(set_device|error_\w+|cuda_stream_\w+_access_policy_window)")
_WRITE_MASK = 2


class Unsupported(Exception):
    pass


def kind(node: Any) -> str:
    return type(node).__name__


def nodes(root: Any) -> list[Any]:
    found: list[Any] = []
    tir.stmt_functor.post_order_visit(root, found.append)
    return found


def packed_name(node: Any) -> str | None:
    return str(node.args[0].value) if kind(node) == "Call" and node.op.name == "tirx.tvm_call_packed" else None


class Reader:
    """Expressions become lists. The host function has variables of its own, so they go by name."""

    def __init__(self, kernels: dict[str, Any]) -> None:
        self.kernels = kernels
        self.names: dict[str, str] = {}
        self.assumptions: list[Any] = []
        self._bound: dict[Any, Any] = {}
        self._maps: dict[Any, Any] = {}

    def expr(self, node: Any) -> Any:
        name = kind(node)
        if isinstance(node, int | float):
            return node
        if name == "IntImm" or (name == "FloatImm" and math.isfinite(node.value)):
            return node.value
        if isinstance(node, tir.Var):
            if node in self._maps:
                return self._maps[node]
            if node.name in self.names:
                return self.names[node.name]
            if node in self._bound:
                return self.expr(self._bound[node])
        elif name in _OPERATORS:
            return [_OPERATORS[name], self.expr(node.a), self.expr(node.b)]
        elif name == "Not":
            return ["==", self.expr(node.a), 0]
        elif name == "Cast":
            return ["float" if "float" in str(node.dtype) else "int", self.expr(node.value)]
        elif name == "Select":
            return ["if", *map(self.expr, (node.condition, node.true_value, node.false_value))]
        elif name == "Call" and (operator := _CALLS.get(node.op.name.rpartition(".")[2])):
            return [operator, *map(self.expr, node.args)]
        raise Unsupported(f"its host code computes `{node}`, which is not plain arithmetic on the arguments")

    def steps(self, node: Any) -> Iterator[Any]:
        name = kind(node)
        if name == "SeqStmt":
            for each in node.seq:
                yield from self.steps(each)
        elif name == "Bind":
            self._bound[node.var] = node.value
        elif name == "AssertStmt" and "Assume: " in str(node.message_parts):
            self.assumptions.append(self.expr(node.condition))
        elif name == "Evaluate" and (called := packed_name(node.value)):
            yield from self._call(called, list(node.value.args)[1:])
        elif name == "IfThenElse":
            branches = [list(self.steps(each)) if each is not None else [] for each in (node.then_case, node.else_case)]
            if any(branches):
                yield ["if", self.expr(node.condition), *branches]
        elif name == "For":
            loop = self.names[node.loop_var.name] = f"loop{len(self.names)}"
            start, step = self.expr(node.min), 1 if node.step is None else self.expr(node.step)
            yield ["for", loop, start, ["+", start, self.expr(node.extent)], step, list(self.steps(node.body))]
        elif name == "While":
            raise Unsupported("its host code has a while loop")
        elif hasattr(node, "body"):
            yield from self.steps(node.body)

    def _call(self, called: str, args: list[Any]) -> Iterator[Any]:
        if called in _TENSOR_MAPS:
            self._maps[args[0]] = [_TENSOR_MAPS[called], *map(self.expr, args[1:])]
        elif kernel := self.kernels.get(called):
            tags = [str(tag) for tag in kernel.attrs["tirx.kernel_launch_params"]]
            tags = [tag for tag in tags if not re.search("use_(programmatic|cooperative)", tag)]
            values, count = [self.expr(each) for each in args], len(kernel.params)
            yield ["launch", called, values[:count], dict(zip(tags, values[count:], strict=True))]
        elif not _PASSED_OVER.fullmatch(called):
            raise Unsupported(f"its host code calls {called}")


def written_tensors(function: Any, kernels: dict[str, Any]) -> set[str]:
    """TMA stores show only in the program as written, and atomics best in the kernels' signatures."""
    names = set()
    for node in nodes(function.body):
        if kind(node) == "BufferStore":
            names.add(node.buffer.data.name)
        elif kind(node) == "Call" and node.op.name == "tl.region" and int(node.args[1]) & _WRITE_MASK:
            names.add(node.args[0].buffer.data.name)
    for kernel in kernels.values():
        constant = set(map(int, kernel.attrs.get("tl.readonly_param_indices", ())))
        names.update(param.name for at, param in enumerate(kernel.params) if at not in constant)
    return names


def alignment(buffer: Any, source: str) -> int:
    """That of one element where the code only ever indexes it, or else that of the widest access."""
    name = re.escape(buffer.data.name) + r"(?:_\d+)*"  # The code generator numbers a name that C++ has taken.
    body = "\n".join(line for line in source.splitlines() if "__global__" not in line)
    body = re.sub(r"\bAtomic(?:Add|Max|Min|Load|Store)(?:Ret)?[\s(]*&", "(", body)  # Not the x2 and x4 forms.
    if re.search(rf"&[\s(]*{name}\b|(?<![.\w]){name}\b(?![\[(])|\b{name}\w*_desc", body):
        return 32 if re.search(r"_global_256|longlong4", source) else 16
    return max(1, int(buffer.dtype.bits * buffer.dtype.lanes) // 8)


def solve_symbols(inputs: list[Any], reader: Reader) -> list[dict[str, Any]]:
    """A symbol is read off an input where it is a size or stride, or failing that a multiple of it plus a number."""
    places = [
        ([measure, buffer.name, axis], value)
        for measure, attribute in (("size", "shape"), ("stride", "strides"))
        for buffer in inputs
        for axis, value in enumerate(getattr(buffer, attribute))
    ]
    symbols = []
    for place, value in sorted(places, key=lambda pair: not isinstance(pair[1], tir.Var)):
        unknown = {
            node.name: node for node in nodes(value) if isinstance(node, tir.Var) and node.name not in reader.names
        }
        linear = len(unknown) == 1 and list(tvm.arith.detect_linear_equation(value, [*unknown.values()]))
        if linear and kind(linear[0]) == "IntImm" and int(linear[0]) > 0:
            ((name, var),) = unknown.items()
            solved = (
                place if isinstance(value, tir.Var) else ["//", ["-", place, reader.expr(linear[1])], int(linear[0])]
            )
            symbols.append({"name": name, "dtype": str(var.dtype), "value": solved})
            reader.names[name] = name
    return symbols


def strides_of(buffer: Any, output: bool) -> list[Any]:
    dense = [math.prod(list(buffer.shape)[axis + 1 :]) for axis in range(len(buffer.shape))]
    equal = tvm.arith.Analyzer().can_prove_equal
    if output and not all(
        equal(given, tir.const(0, given.dtype) + wanted) for given, wanted in zip(buffer.strides, dense, strict=False)
    ):
        raise Unsupported(f"its output {buffer.name} is not contiguous, so the caller must pass it: see `outputs`")
    return list(buffer.strides) or dense


def entry(kernel: Any) -> dict[str, Any]:
    buffers = [node.buffer for node in nodes(kernel.body) if kind(node) == "AllocBuffer"]
    static = sum(
        math.prod(map(int, each.shape)) * each.dtype.bits * each.dtype.lanes // 8
        for each in buffers
        if each.scope() in ("shared", "shared.barrier", "shared.cluster_barrier")
    )
    dynamic = int(kernel.attrs.get("dyn_shared_memory_buf", 0))
    return {
        "shared_memory": dynamic + (-(-static // 1024) * 1024 if dynamic else static),  # The dynamic part is aligned.
        "waits": bool(kernel.attrs.get("has_cuda_pdl_sync", False)),
        "cooperative": bool(kernel.attrs.get("use_cooperative_groups", False)),
    }


def describe(function: Any, artifact: Any, outputs: list[int]) -> dict[str, Any]:
    kernels = dict(sorted((var.name_hint, each) for var, each in artifact.device_mod.functions.items()))
    reader, source = Reader(kernels), str(artifact.kernel_source)
    things = [function.buffer_map.get(param, param) for param in function.params]
    buffers = [each for each in things if not isinstance(each, tir.Var)]
    if not all(-len(things) <= at < len(things) and not isinstance(things[at], tir.Var) for at in outputs):
        raise Unsupported(f"the outputs {outputs} are not all tensors among its {len(things)} parameters")
    returned = [things[at].name for at in outputs]
    if len(set(returned)) == len(buffers):
        raise Unsupported("it takes no tensor, so a call would have no device")
    reader.names = {getattr(each, "data", each).name: each.name for each in things}
    symbols = solve_symbols([each for each in buffers if each.name not in returned], reader)
    # What no input shows, the caller gives.
    sizes = [node for each in buffers for value in (*each.shape, *each.strides) for node in nodes(value)]
    things += {
        node.name: node for node in sizes if isinstance(node, tir.Var) and node.name not in reader.names
    }.values()
    reader.names |= {each.name: each.name for each in things if isinstance(each, tir.Var)}

    written, params = written_tensors(function, kernels), []
    for each in things:
        param: dict[str, Any] = {"name": each.name, "dtype": _DTYPES.get(str(each.dtype), str(each.dtype))}
        if not isinstance(each, tir.Var):
            param |= {
                "shape": [reader.expr(size) for size in each.shape],
                "strides": [reader.expr(stride) for stride in strides_of(each, each.name in returned)],
                "alignment": alignment(each, source),
                "written": each.data.name in written,
                "output": each.name in returned,
            }
        params.append(param)
    params.sort(key=lambda param: returned.index(param["name"]) + 1 if param["name"] in returned else 0)
    (host,) = artifact.host_mod.functions.values()
    steps = list(reader.steps(host.body))
    templates = tilelang.env.TILELANG_TEMPLATE_PATH
    debug = Path(templates, "tl_templates/cuda/debug.h").read_text()
    return {
        "source": source,
        "params": params,
        "symbols": symbols,
        "assumptions": reader.assumptions,
        "entries": {name: entry(kernel) for name, kernel in kernels.items()},
        "steps": steps,
        "includes": [str(Path(each).resolve()) for each in (templates, tilelang.env.CUTLASS_INCLUDE_DIR)],
        "clashing": sorted(set(re.findall(r"__device__ void\s+(\w+)", debug))),
    }
