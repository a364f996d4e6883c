"""Unrolls loops and inlines branches, wherever the constants and the shapes decide what runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kq.graph.build import Builder, Tensor
from kq.graph.inference import SHAPE_ARGUMENT_SIZE, UNKNOWN
from kq.graph.trace import Body, Type, keep, type_of
from kq.runtime import run_once

MOST_STEPS = 4096  # a longer loop stays one node
ENDLESS = 2**31 - 1  # exporters give a while loop at least this trip count


def branch(op: Builder, condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if condition.is_constant:
        return tuple((then_branch if condition.value.item() else else_branch)())
    types = [_either(type_of(a), type_of(b)) for a, b in zip(then_branch(), else_branch(), strict=True)]
    bodies = {"then_branch": then_branch, "else_branch": else_branch}
    return tuple(keep(op, "If", [condition], bodies, len(types), types))


def loop(op: Builder, trips: Tensor | None, going: Tensor | None, *states: Any, body: Body) -> tuple[Any, ...]:
    try:
        return _unrolled(op, trips, going or op.constant(True), states, body)
    except NotImplementedError:
        types = _loop_types(op, states, body)
        return tuple(keep(op, "Loop", [trips, going, *states], {"body": body}, len(types), types))


def scan(
    op: Builder,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def layouts(axes: Sequence[int], directions: Sequence[int], count: int) -> list[tuple[int, int]]:
        return [(axes[i] if axes else 0, -1 if directions and directions[i] else 1) for i in range(count)]

    states, rows, columns = list(inputs[:-num_scan_inputs]), [], []
    read = layouts(scan_input_axes, scan_input_directions, num_scan_inputs)
    for x, (axis, order) in zip(inputs[len(states) :], read, strict=True):
        if not x.is_static or not 0 < x.shape[axis] <= MOST_STEPS:
            raise NotImplementedError
        columns.append(unstack(x, axis)[::order])
    for items in zip(*columns, strict=True):
        results = body(*states, *items)
        states = results[: len(states)]
        _settle(op, states)
        rows.append(results[len(states) :])
    written = zip(zip(*rows, strict=True), layouts(scan_output_axes, scan_output_directions, len(rows[0])), strict=True)
    return *states, *(stack(column[::order], axis) for column, (axis, order) in written)


def stack(items: Sequence[Tensor], axis: int) -> Tensor:
    op = items[0].op
    parts = [op.Unsqueeze(item, [axis]) for item in items]
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    count = x.shape[axis]
    return [x.op.Squeeze(part, [axis]) for part in x.op.Split(x, [1] * count, axis=axis, outputs=count)]


def _unrolled(op: Builder, trips: Tensor | None, going: Tensor, states: Sequence[Any], body: Body) -> tuple[Any, ...]:
    """Raises NotImplementedError as soon as the number of steps turns out to depend on the data."""
    limit = ENDLESS if trips is None else trips.value.item()
    if MOST_STEPS < limit < ENDLESS:
        raise NotImplementedError
    rows: list[list[Tensor]] = []
    while len(rows) < limit and going.value.item():
        if len(rows) == MOST_STEPS:
            raise NotImplementedError
        results = body(op.constant(len(rows), np.int64), going, *states)
        going, *states = results[: 1 + len(states)]
        _settle(op, [going, *states])
        rows.append(results[1 + len(states) :])
    return *states, *(stack(column, 0) for column in zip(*rows, strict=True))


def _settle(op: Builder, values: Sequence[Any]) -> None:
    """Work out counters at once, or each step would evaluate them from the start of the loop."""
    tensors = [x for x in values if isinstance(x, Tensor) and x.is_constant and x.known is None]
    if small := [x for x in tensors if x.size <= SHAPE_ARGUMENT_SIZE]:
        for x, array in zip(small, run_once(op.program(small), {}), strict=True):
            x.known = array


def _loop_types(op: Builder, states: Sequence[Any], body: Body) -> list[Type]:
    """Trace one step on stand-ins. To run the loop on zeros would tell nothing, and might never end."""
    given = [type_of(x) for x in states]
    signature = [((), np.dtype(np.int64)), ((), np.dtype(bool)), *given]
    _, *results = map(type_of, body(*(op.input(f"kq:state{i}", *each) for i, each in enumerate(signature))))
    if results[: len(given)] != given:
        return [((UNKNOWN,), dtype) for _, dtype in results]
    return given + [((UNKNOWN, *shape), dtype) for shape, dtype in results[len(given) :]]


def _either(a: Type, b: Type) -> Type:
    sizes = tuple(size if size == other else UNKNOWN for size, other in zip(a[0], b[0], strict=False))
    return sizes if len(a[0]) == len(b[0]) else (UNKNOWN,), a[1]
