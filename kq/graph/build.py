"""Writes ONNX graphs as if they were numpy: `op.Relu(x @ w + 1)`.

Every graph is built for concrete input shapes. So each tensor knows its shape, all arithmetic on shapes is done here
and now, and onnxruntime can plan its memory and choose its fastest layouts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from kq.graph.inference import SHAPE_ARGUMENT_SIZE, UNKNOWN, Types, declared_types, element_type
from kq.graph.load import OPSET
from kq.runtime import IR_VERSION, Program, run_once

SHAPED_BY_DATA = {"NonZero", "Unique", "NonMaxSuppression"}
# Constants that come from these are worked out without the cost of starting a session.
IN_NUMPY: dict[str, Callable[..., Any]] = {"Add": np.add, "Mul": np.multiply, "Div": np.divide, "Sqrt": np.sqrt}
IN_NUMPY |= dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Identity"), lambda x, *_: x)


def _operator(op_type: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else self.op.constant(other, self.dtype)
        return self.op.call(op_type, (other, self) if swap else (self, other))[0]

    return method


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in the graph that is being built. Arithmetic, comparisons and `@` add nodes."""

    op: Builder
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    source: Call | None = None
    is_constant: bool = False
    known: np.ndarray | None = None

    __array_ufunc__ = None  # makes `array * tensor` use the methods below
    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swap=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", swap=True)
    __pow__, __and__, __or__ = _operator("Pow"), _operator("And"), _operator("Or")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __neg__(self) -> Tensor:
        return self.op.Neg(self)

    def __repr__(self) -> str:
        return f"Tensor({self.name}, {self.shape}, {self.dtype})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_static(self) -> bool:
        return UNKNOWN not in self.shape

    @property
    def value(self) -> np.ndarray:
        """The array behind a constant, worked out on first use."""
        if not self.is_constant:
            raise NotImplementedError("an argument that depends on the input")
        if self.known is None:
            assert self.source is not None
            if self.source.op_type in IN_NUMPY and (self.dtype.kind == "f" or self.source.op_type != "Div"):
                arguments = [x.value for x in self.source.reads]
                with np.errstate(all="ignore"):
                    self.known = np.asarray(IN_NUMPY[self.source.op_type](*arguments), self.dtype).reshape(self.shape)
            else:
                self.known = run_once(self.op.program([self]), {})[0]
        return self.known

    def made_by(self, op_type: str) -> Call | None:
        """The call that made this tensor, if it is of that operator."""
        return self.source if self.source and self.source.op_type == op_type else None

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == dtype else self.op.Cast(self, to=element_type(dtype))

    def reshape(self, *shape: int) -> Tensor:
        return self if shape == self.shape else self.op.Reshape(self, list(shape), allowzero=int(0 in shape))

    def transpose(self, *order: int) -> Tensor:
        return self if list(order) == sorted(order) else self.op.Transpose(self, perm=list(order))

    def moveaxis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.transpose(*order)

    def expand(self, *shape: int) -> Tensor:
        return self if shape == self.shape else self.op.Expand(self, list(shape))

    def pad(self, axis: int, before: int, after: int) -> Tensor:
        widths = np.zeros((2, self.ndim), np.int64)  # onnxruntime overlooks Pad's `axes` when it moves a Transpose
        widths[:, axis] = before, after
        return self.op.Pad(self, widths.ravel()) if before or after else self

    def sum(self, axes: Iterable[int], *, keepdims: bool = False) -> Tensor:
        axes = list(axes)
        return self.op.ReduceSum(self, axes, keepdims=int(keepdims)) if axes else self


@dataclass(eq=False)
class Call:
    """One node on the tape. `captured` are the tensors that its subgraphs read from outside."""

    proto: onnx.NodeProto
    inputs: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    captured: Sequence[Tensor] = ()
    outputs: list[Tensor] = field(default_factory=list)
    number: int = field(default_factory=itertools.count().__next__)  # later calls have higher ones

    @property
    def op_type(self) -> str:
        """With its domain, outside the standard one: "com.microsoft.Gelu"."""
        return f"{self.proto.domain}.{self.proto.op_type}".lstrip(".")

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in (*self.inputs, *self.captured) if tensor is not None]


class Builder:
    """Records operators on a tape. `op.Conv(x, w, strides=[2, 2])` gives a tensor, and with `outputs=n` a list.

    An input may also be None (left out), an array, a list of ints (int64), or a float (float32).
    """

    def __init__(self, opsets: Mapping[str, int] | None = None) -> None:
        self.opsets = dict(opsets or {"": OPSET})
        self.tape: list[Call] = []
        self.for_cpu = True  # whether to choose the forms that are quickest there, among those with the same values
        self.exact: set[Call] = set()  # those that no quicker but coarser arithmetic may replace
        self._names = (f"kq:{number}" for number in itertools.count())

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def emit(*inputs: Any, outputs: int | None = None, **attributes: Any) -> Tensor | list[Tensor]:
            results = self.call(op_type, inputs, attributes, outputs or 1)
            return results if outputs else results[0]

        return emit

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        return Tensor(self, name, tuple(shape), np.dtype(dtype))

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        if dtype is None and isinstance(value, list | tuple | range) and not array.size:
            array = array.astype(np.int64)
        elif dtype is None and array.dtype == np.float64:
            array = array.astype(np.float32)
        return Tensor(self, next(self._names), array.shape, array.dtype, is_constant=True, known=array)

    def zeros(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        return self.constant(np.zeros(shape, dtype))

    def call(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        outputs: int = 1,
        captured: Sequence[Tensor] = (),
        types: Sequence[tuple[tuple[int, ...], np.dtype]] = (),
    ) -> list[Tensor]:
        """Add one node, and work out the shapes and types of its outputs unless they are given."""
        domain, _, op_type = op_type.rpartition(".")
        tensors = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        attributes = {name: value for name, value in (attributes or {}).items() if value is not None}
        proto = onnx.NodeProto(op_type=op_type, domain=domain, input=[x.name if x else "" for x in tensors])
        proto.output.extend(itertools.islice(self._names, outputs))
        proto.attribute.extend(itertools.starmap(_attribute, attributes.items()))
        call = Call(proto, tensors, attributes, captured)
        constant = all(x.is_constant for x in call.reads)
        for name, (shape, dtype) in zip(proto.output, types or self._infer(call), strict=True):
            call.outputs.append(Tensor(self, name, shape, dtype, call, constant))
        self.tape.append(call)
        return call.outputs

    def redirect(self, call: Call, result: Tensor) -> None:
        """Let a call's one output be another tensor with the same values. onnxruntime sorts the nodes anew."""
        call.proto = onnx.helper.make_node("Identity", [result.name], call.proto.output)
        call.inputs, call.attributes = [result], {}

    def program(self, outputs: Sequence[Tensor]) -> Program:
        """The graph that computes `outputs`, and nothing else."""
        calls, leaves = self.behind(outputs)
        nodes = [call.proto for call in calls]
        nodes += [onnx.helper.make_node("Identity", [x.name], [f"kq:output{i}"]) for i, x in enumerate(outputs)]
        return self._assemble(nodes, [f"kq:output{i}" for i in range(len(outputs))], leaves)

    def behind(self, outputs: Sequence[Tensor]) -> tuple[list[Call], list[Tensor]]:
        """The calls that compute `outputs`, and the inputs and constants that those start from."""
        calls: dict[Call, None] = {}
        leaves: dict[Tensor, None] = {}
        pending = list(outputs)
        while pending:
            tensor = pending.pop()
            if tensor.source is None or (tensor.known is not None and len(tensor.source.outputs) == 1):
                leaves[tensor] = None
            elif tensor.source not in calls:
                calls[tensor.source] = None
                pending += tensor.source.reads
        return sorted(calls, key=lambda call: call.number), list(leaves)

    def erase(self) -> None:
        """Free the tape's constants now. Calls and tensors point at each other, and so would wait for the collector."""
        for call in self.tape:
            call.inputs, call.outputs = [], []
        self.tape.clear()
        self.exact.clear()

    def _assemble(self, nodes: list[onnx.NodeProto], outputs: Iterable[str], leaves: Iterable[Tensor]) -> Program:
        program = Program(onnx.ModelProto(ir_version=IR_VERSION, opset_import=self.opset_ids))
        graph = program.proto.graph
        graph.name = "kq"
        graph.node.extend(nodes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for tensor in leaves:
            if tensor.known is None:
                sizes = [None if size == UNKNOWN else size for size in tensor.shape]
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, element_type(tensor.dtype), sizes))
            else:
                program.add_constant(tensor.name, tensor.known)
        return program

    @functools.cached_property
    def opset_ids(self) -> list[onnx.OperatorSetIdProto]:
        return list(itertools.starmap(onnx.helper.make_opsetid, self.opsets.items()))

    def _infer(self, call: Call) -> Types:
        """By ONNX's inference; else with the constant arguments worked out; else by running the node on zeros."""

        def settled(types: Types) -> bool:
            return bool(types) and all(UNKNOWN not in shape for shape, _ in types)

        types = declared_types(call, self.opset_ids)
        arguments = [x for x in call.reads if x.ndim <= 1 and x.size <= SHAPE_ARGUMENT_SIZE]
        if not settled(types) and [x.value for x in arguments if x.is_constant and x.known is None]:
            types = declared_types(call, self.opset_ids)
        by_data = (
            call.op_type in SHAPED_BY_DATA
            or (call.op_type == "Compress" and not call.reads[1].is_constant)
            or not all(x.is_static for x in call.reads)
            or (not call.proto.domain and any(x.dtype == np.int64 and not x.is_constant for x in arguments))
        )
        if settled(types) or (types and by_data and not all(x.is_constant for x in call.reads)):
            return types
        if not all(x.is_static for x in call.reads):
            return [((UNKNOWN,), call.reads[0].dtype)] * len(call.proto.output)
        feeds = {x.name: x.value if x.is_constant else np.zeros(x.shape, x.dtype) for x in call.reads}
        program = self._assemble([call.proto], call.proto.output, dict.fromkeys(call.reads))
        return [(result.shape, result.dtype) for result in run_once(program, feeds)]


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(np.asarray(value))
    empty = isinstance(value, list | tuple) and not value
    return onnx.helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if empty else None)
