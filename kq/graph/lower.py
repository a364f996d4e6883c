"""Operators that disappear from every graph: once its shapes are known, or because onnxruntime lacks them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from kq.graph import control, functions, steps, true_sizes
from kq.graph.build import Builder, Tensor
from kq.graph.inference import UNKNOWN
from kq.graph.trace import Items, Lowering, keep

LARGE_WEIGHT = 2**16

LOWERINGS: dict[str, Lowering] = {"If": control.branch, "Loop": control.loop, "Scan": control.scan}
LOWERINGS |= {"Gather": steps.gather, "Slice": steps.slice_}
LOWERINGS |= {"ConvTranspose": true_sizes.conv_transpose, "Resize": true_sizes.resize}
LOWERINGS |= {name: functools.partial(true_sizes.pool, name) for name in ("AveragePool", "LpPool", "MaxPool")}
LOWERINGS |= dict.fromkeys(functions.TOO_NEW, functions.expand_if_too_new)


def lowering(*op_types: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(op_types, function))
        return function

    return register


@lowering("Identity", "Dropout")
def identity(op: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


@lowering("Constant")
def constant(op: Builder, **attributes: Any) -> Tensor:
    [value] = attributes.values()
    return op.constant(value)


@lowering("Shape")
def shape(op: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    if not x.is_static:
        raise NotImplementedError
    return op.constant(x.shape[start:end], np.int64)


@lowering("Size")
def size(op: Builder, x: Tensor) -> Tensor:
    return op.constant(shape(op, x).value.prod(), np.int64)


@lowering("CastLike")
def cast_like(op: Builder, x: Tensor, like: Tensor, **_: Any) -> Tensor:
    return x.astype(like.dtype)


@lowering("MatMul")
def matmul(op: Builder, x: Tensor, w: Tensor) -> Tensor:
    """Gemm packs a large weight from either order, so neither pass makes onnxruntime transpose a copy of it first."""
    swap = w.made_by("Transpose")
    stored = swap.reads[0] if swap and swap.attributes.get("perm") != [0, 1] else w
    if stored.source or not (stored.is_constant and x.is_static and w.ndim == 2 and w.size >= LARGE_WEIGHT):
        raise NotImplementedError
    y = op.Gemm(x.reshape(x.size // w.shape[0], w.shape[0]), stored, transB=int(stored is not w))
    return y.reshape(*x.shape[:-1], w.shape[1])


@lowering("Pad")
def pad(
    op: Builder, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, **attributes: Any
) -> Tensor:
    """Name every axis. onnxruntime overlooks `axes` when it moves a Transpose past a Pad."""
    if axes is None or not x.is_static:
        raise NotImplementedError
    widths = np.zeros((2, x.ndim), np.int64)
    widths[:, axes.value] = pads.value.reshape(2, -1)
    return op.Pad(x, widths.ravel(), value, **attributes)


@lowering("Conv")
def conv(op: Builder, x: Tensor, *parameters: Tensor | None, pads: Sequence[int] = (), **attributes: Any) -> Tensor:
    """Take in a Pad of zeros. Its own gradient would be a copy, and would leave the CPU's blocked layout."""
    padding = x.made_by("Pad")
    if not padding or padding.attributes.get("mode", "constant") != "constant" or any(padding.inputs[3:]):
        raise NotImplementedError
    inner, given, *fill = padding.reads
    widths = given.value.reshape(2, -1)
    is_explicit = attributes.pop("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not is_explicit or any(y.value.any() for y in fill) or widths[:, :2].any() or (widths < 0).any():
        raise NotImplementedError
    return op.Conv(inner, *parameters, pads=(widths[:, 2:].ravel() + (pads or 0)).tolist(), **attributes)


@lowering("Log1p")
def log1p(op: Builder, x: Tensor) -> Tensor:
    small = op.Clip(x, -0.5, 0.5)
    return op.Where(op.Abs(x) < 0.5, 2 * op.Atanh(small / (small + 2)), op.Log(x + 1))


@lowering("Expm1")
def expm1(op: Builder, x: Tensor) -> Tensor:
    return op.Where(op.Abs(x) < 0.5, op.Tanh(x / 2) * (op.Exp(x) + 1), op.Exp(x) - 1)


def time_first(recurrence: Lowering) -> Lowering:
    """Give an LSTM, GRU or RNN that knows only the layout with time first the other layout too."""

    def any_layout(op: Builder, *inputs: Tensor | None, layout: int = 0, **attributes: Any) -> tuple[Tensor, ...]:
        if not layout:
            return tuple(recurrence(op, *inputs, **attributes))
        # The sequence and the two initial states
        swapped = [x.transpose(1, 0, 2) if x and position in (0, 5, 6) else x for position, x in enumerate(inputs)]
        y, *states = recurrence(op, *swapped, **attributes)
        return y.transpose(2, 0, 1, 3), *(state.transpose(1, 0, 2) for state in states)

    return any_layout


def _fused(op_type: str, outputs: int, op: Builder, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    return keep(op, op_type, inputs, attributes, outputs)


for _name, _outputs in {"LSTM": 3, "GRU": 2, "RNN": 2}.items():
    LOWERINGS[_name] = time_first(functools.partial(_fused, _name, _outputs))


@lowering("SequenceEmpty")
def sequence_empty(op: Builder, *, dtype: int = ir.DataType.FLOAT) -> Items:
    return Items([], ir.DataType(dtype).numpy())


@lowering("SequenceConstruct")
def sequence_construct(op: Builder, *items: Tensor) -> Items:
    return Items(items, items[0].dtype)


@lowering("SplitToSequence")
def split_to_sequence(
    op: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Items | Tensor:
    if not x.is_static or (split and not split.is_constant):
        attributes = {"axis": axis, "keepdims": keepdims}
        return op.call("SplitToSequence", [x, split], attributes, types=[((UNKNOWN,), x.dtype)])[0]
    if split is None and not keepdims:
        return Items(control.unstack(x, axis), x.dtype)
    sizes, total = split.value.tolist() if split else 1, x.shape[axis]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    return Items(op.Split(x, sizes, axis=axis, outputs=len(sizes)), x.dtype)


@lowering("SequenceAt")
def sequence_at(op: Builder, items: Items, position: Tensor) -> Tensor:
    return _known(items)[_position(items, position)]


@lowering("SequenceInsert")
def sequence_insert(op: Builder, items: Items, x: Tensor, position: Tensor | None = None) -> Items:
    at = position.value.item() if position else len(_known(items))
    return Items([*_known(items)[:at], x, *items[at:]], x.dtype)


@lowering("SequenceErase")
def sequence_erase(op: Builder, items: Items, position: Tensor | None = None) -> Items:
    at = _position(items, position or op.constant(-1))
    return Items([*items[:at], *items[at + 1 :]], items.dtype)


@lowering("SequenceLength")
def sequence_length(op: Builder, items: Items) -> Tensor:
    if isinstance(items, Items):
        return op.constant(len(items), np.int64)
    return op.call("SequenceLength", [items], types=[((), np.dtype(np.int64))])[0]


@lowering("ConcatFromSequence")
def concat_from_sequence(op: Builder, items: Items, *, axis: int, new_axis: int = 0) -> Tensor:
    return control.stack(_known(items), axis) if new_axis else op.Concat(*_known(items), axis=axis)


def _known(items: Items | Tensor) -> Items:
    if not isinstance(items, Items):
        raise NotImplementedError
    return items


def _position(items: Items, position: Tensor) -> int:
    count, at = len(_known(items)), position.value.item()
    if not -count <= at < count:
        raise NotImplementedError  # onnxruntime will say what is wrong
    return at % count
