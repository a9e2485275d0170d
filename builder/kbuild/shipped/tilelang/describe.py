"""Reads from TileLang's IR what a binding must check, and how the kernels are launched.

The result has the form of `kbuild.model.tilelang.Lowered`. kbuild does not use TileLang's own C launcher, which lets
every kernel start before the previous one has ended, and drops the loops and conditions around a launch.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilelang
from tilelang import tvm

from .forks import Unsupported

tir = tvm.tirx

_OPERATORS = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "rem", "FloorDiv": "//", "FloorMod": "%", "Min": "min",
    "Max": "max", "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "And": "and", "Or": "or",
}  # fmt: skip
_CALLS = {"shift_left": "<<", "shift_right": ">>", "bitwise_and": "&", "bitwise_or": "|", "if_then_else": "if"}
_TORCH_DTYPES = {"float8_e4m3": "float8_e4m3fn", "float4_e2m1fnx2": "float4_e2m1fn_x2"}
_TENSOR_MAPS = {"__tvm_tensormap_create_tiled": "tiled", "__tvm_tensormap_create_im2col": "im2col"}
# The binding chooses the device itself, and the L2 policy is a hint that would outlast the call.
_IGNORED_CALLS = re.compile(r"__tvm_(set_device|error_\w+|cuda_stream_\w+_access_policy_window)")
_WRITE_MASK = 2


def kind(node: Any) -> str:
    return type(node).__name__


def find_nodes(root: Any, wanted: str) -> list[Any]:
    """Return the nodes of one kind, or of a kind derived from it, in a statement or an expression."""
    found: list[Any] = []
    tir.stmt_functor.post_order_visit(root, found.append)
    return [node for node in found if isinstance(node, getattr(tir, wanted))]


class HostReader:
    """Turns the IR of the host function into the lists that stand for expressions and steps."""

    def __init__(self, kernels: dict[str, Any], names: dict[str, str]) -> None:
        self.kernels = kernels
        # The host function has its own copies of the variables, so they are matched by name.
        self.names = names
        self.assumptions: list[Any] = []
        self._bound: dict[Any, Any] = {}
        self._tensor_maps: dict[Any, Any] = {}

    def unknowns(self, node: Any) -> dict[str, Any]:
        return {var.name: var for var in find_nodes(node, "Var") if var.name not in self.names}

    def bind(self, statement: Any) -> None:
        self._bound[statement.var] = statement.value

    def expr(self, node: Any) -> Any:
        if isinstance(node, int | float):
            return node
        match kind(node):
            case "IntImm" | "FloatImm" if math.isfinite(node.value):
                return node.value
            case "Var" | "SizeVar" if node in self._tensor_maps:
                return self._tensor_maps[node]
            case "Var" | "SizeVar" if node.name in self.names:
                return self.names[node.name]
            case "Var" | "SizeVar" if node in self._bound:
                return self.expr(self._bound[node])
            case name if name in _OPERATORS:
                return [_OPERATORS[name], self.expr(node.a), self.expr(node.b)]
            case "Not":
                return ["==", self.expr(node.a), 0]
            case "Cast":
                return ["float" if "float" in str(node.dtype) else "int", self.expr(node.value)]
            case "Select":
                return ["if", *map(self.expr, (node.condition, node.true_value, node.false_value))]
            case "Call" if operator := _CALLS.get(node.op.name.rpartition(".")[2]):
                return [operator, *map(self.expr, node.args)]
        raise Unsupported(f"its host code computes `{node}`, which is not plain arithmetic on the arguments")

    def steps(self, node: Any) -> Iterator[Any]:
        match kind(node):
            case "SeqStmt":
                for statement in node.seq:
                    yield from self.steps(statement)
            case "Bind":
                self.bind(node)
            case "AssertStmt" if "Assume: " in str(node.message_parts):
                self.assumptions.append(self.expr(node.condition))
            case "Evaluate" if kind(node.value) == "Call" and node.value.op.name == "tirx.tvm_call_packed":
                function, *args = node.value.args
                yield from self._call(str(function.value), args)
            case "IfThenElse":
                branches = [list(self.steps(node.then_case)), list(self.steps(node.else_case))]
                if any(branches):
                    yield ["if", self.expr(node.condition), *branches]
            case "For":
                counter = self.names[node.loop_var.name] = f"loop{len(self.names)}"
                start = self.expr(node.min)
                step = 1 if node.step is None else self.expr(node.step)
                yield ["for", counter, start, ["+", start, self.expr(node.extent)], step, list(self.steps(node.body))]
            case "While":
                raise Unsupported("its host code has a while loop")
            case _ if hasattr(node, "body"):
                yield from self.steps(node.body)

    def _call(self, function: str, args: list[Any]) -> Iterator[Any]:
        if function in _TENSOR_MAPS:
            self._tensor_maps[args[0]] = [_TENSOR_MAPS[function], *map(self.expr, args[1:])]
        elif kernel := self.kernels.get(function):
            # The kernel's arguments are followed by a value for each tag, except for the two tags that are flags.
            tags = map(str, kernel.attrs["tirx.kernel_launch_params"])
            sizes = [tag for tag in tags if not re.search("use_(programmatic|cooperative)", tag)]
            values = list(map(self.expr, args))
            count = len(kernel.params)
            yield ["launch", function, values[:count], dict(zip(sizes, values[count:], strict=True))]
        elif not _IGNORED_CALLS.fullmatch(function):
            raise Unsupported(f"its host code calls {function}")


def written_assumptions(node: Any, reader: HostReader) -> Iterator[Any]:
    """Yield each T.assume of the program as it was written that always applies, and that the host can compute."""
    match kind(node):
        case "SeqStmt":
            for statement in node.seq:
                yield from written_assumptions(statement, reader)
        case "Evaluate" if kind(node.value) == "Call" and node.value.op.name == "tirx.assume":
            with contextlib.suppress(Unsupported):  # It is about a thread, or about the values in a tensor.
                yield reader.expr(node.value.args[0])
        case "Bind":
            reader.bind(node)
        case "SBlockRealize":
            yield from written_assumptions(node.block.body, reader)
        case "AttrStmt":
            yield from written_assumptions(node.body, reader)


def written_tensors(function: Any, kernels: dict[str, Any]) -> set[str]:
    """TMA stores show only in the program as it was written, and atomics show best in the kernels' signatures."""
    names = {store.buffer.data.name for store in find_nodes(function.body, "BufferStore")}
    for call in find_nodes(function.body, "Call"):
        if call.op.name == "tl.region" and int(call.args[1]) & _WRITE_MASK:
            names.add(call.args[0].buffer.data.name)
    for kernel in kernels.values():
        read_only = set(map(int, kernel.attrs.get("tl.readonly_param_indices", ())))
        names.update(param.name for index, param in enumerate(kernel.params) if index not in read_only)
    return names


def alignment(buffer: Any, source: str) -> int:
    """A tensor that the code only indexes needs the alignment of one element. Any other needs the widest access's."""
    name = re.escape(buffer.data.name) + r"(?:_\d+)*"  # The code generator numbers a name that C++ has taken.
    body = "\n".join(line for line in source.splitlines() if "__global__" not in line)
    # A scalar atomic takes the address of only one element, unlike its x2 and x4 forms.
    body = re.sub(r"\bAtomic(?:Add|Max|Min|Load|Store)(?:Ret)?[\s(]*&", "(", body)
    if re.search(rf"&[\s(]*{name}\b|(?<![.\w]){name}\b(?![\[(])|\b{name}\w*_desc", body):
        return 32 if re.search(r"_global_256|longlong4", source) else 16
    return max(1, int(buffer.dtype.bits * buffer.dtype.lanes) // 8)


def solve_symbols(inputs: list[Any], reader: HostReader) -> Iterator[dict[str, Any]]:
    """Compute each symbol from a size or stride that equals it, or failing that, from one that is linear in it."""
    places = []
    for measure, attribute in (("size", "shape"), ("stride", "strides")):
        for buffer in inputs:
            places += [([measure, buffer.name, axis], value) for axis, value in enumerate(getattr(buffer, attribute))]
    for place, value in sorted(places, key=lambda pair: not isinstance(pair[1], tir.Var)):
        unknowns = list(reader.unknowns(value).values())
        if len(unknowns) != 1:
            continue
        match list(tvm.arith.detect_linear_equation(value, unknowns)):
            case [factor, offset] if kind(factor) == "IntImm" and int(factor) > 0:
                solved = place if isinstance(value, tir.Var) else ["//", ["-", place, reader.expr(offset)], int(factor)]
                name = reader.names[unknowns[0].name] = unknowns[0].name
                yield {"name": name, "dtype": str(unknowns[0].dtype), "value": solved}


def strides_of(buffer: Any, is_output: bool) -> list[Any]:
    dense = [math.prod(list(buffer.shape)[axis + 1 :]) for axis in range(len(buffer.shape))]
    for given, wanted in zip(buffer.strides, dense, strict=False):
        if is_output and not tvm.arith.Analyzer().can_prove_equal(given, tir.const(0, given.dtype) + wanted):
            raise Unsupported(f"its output {buffer.name} is not contiguous, so the caller must pass it: see `outputs`")
    return list(buffer.strides) or dense


def describe_entry(kernel: Any) -> dict[str, Any]:
    static = 0
    for node in find_nodes(kernel.body, "AllocBuffer"):
        if node.buffer.scope() in ("shared", "shared.barrier", "shared.cluster_barrier"):
            static += math.prod(map(int, node.buffer.shape)) * node.buffer.dtype.bits * node.buffer.dtype.lanes // 8
    dynamic = int(kernel.attrs.get("dyn_shared_memory_buf", 0))
    if dynamic:  # The dynamic part starts at a multiple of 1024 bytes.
        static = math.ceil(static / 1024) * 1024
    return {
        "shared_memory": static + dynamic,
        "waits": bool(kernel.attrs.get("has_cuda_pdl_sync", False)),
        "cooperative": bool(kernel.attrs.get("use_cooperative_groups", False)),
    }


def describe(function: Any, artifact: Any, output_positions: list[int], *, checks_assumptions: bool) -> dict[str, Any]:
    kernels = dict(sorted((var.name_hint, kernel) for var, kernel in artifact.device_mod.functions.items()))
    source = str(artifact.kernel_source)
    params = [function.buffer_map.get(param, param) for param in function.params]
    buffers = [param for param in params if not isinstance(param, tir.Var)]
    for position in output_positions:
        if not -len(params) <= position < len(params) or isinstance(params[position], tir.Var):
            raise Unsupported(f"the outputs {output_positions} are not all tensors among its {len(params)} parameters")
    outputs = [params[position].name for position in output_positions]
    inputs = [buffer for buffer in buffers if buffer.name not in outputs]
    if not inputs:
        raise Unsupported("it takes no tensor, so a call would have no device")

    reader = HostReader(kernels, {getattr(param, "data", param).name: param.name for param in params})
    symbols = list(solve_symbols(inputs, reader))
    for buffer in buffers:  # The caller passes the symbols that no input gives.
        for value in (*buffer.shape, *buffer.strides):
            for name, var in reader.unknowns(value).items():
                params.append(var)
                reader.names[name] = name

    written = written_tensors(function, kernels)
    described = []
    # The inputs keep their order, and the outputs follow in the order in which they are returned.
    for param in sorted(params, key=lambda param: outputs.index(param.name) if param.name in outputs else -1):
        described.append({"name": param.name, "dtype": _TORCH_DTYPES.get(str(param.dtype), str(param.dtype))})
        if not isinstance(param, tir.Var):
            described[-1] |= {
                "shape": list(map(reader.expr, param.shape)),
                "strides": list(map(reader.expr, strides_of(param, param.name in outputs))),
                "alignment": alignment(param, source),
                "written": param.data.name in written,
                "output": param.name in outputs,
            }
    if not checks_assumptions:
        reader.assumptions += written_assumptions(function.body, reader)
    (host,) = artifact.host_mod.functions.values()
    templates = tilelang.env.TILELANG_TEMPLATE_PATH
    debug_header = Path(templates, "tl_templates/cuda/debug.h").read_text()
    return {
        "source": source,
        "params": described,
        "symbols": symbols,
        "steps": list(reader.steps(host.body)),
        "assumptions": reader.assumptions,  # Reading the steps has collected them.
        "entries": {name: describe_entry(kernel) for name, kernel in kernels.items()},
        "includes": [str(Path(folder).resolve()) for folder in (templates, tilelang.env.CUTLASS_INCLUDE_DIR)],
        "clashing": sorted(set(re.findall(r"__device__ void\s+(\w+)", debug_header))),
    }
