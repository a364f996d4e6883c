"""Operators that move values about without changing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kq.autodiff.reverse import Cotangents, rule
from kq.autodiff.rules.indexing import scatter_along
from kq.graph.build import Builder, Tensor

reshape = rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")(lambda op, g, y, x, *_, **__: g.reshape(*x.shape))
triangle = rule("Trilu")(lambda op, g, y, x, k=None, upper=1: op.Trilu(g, k, upper=upper))
reverse = rule("ReverseSequence")(lambda op, g, y, x, lengths, **axes: op.ReverseSequence(g, lengths, **axes))
space_to_depth = rule("SpaceToDepth")(lambda op, g, y, x, **attributes: op.DepthToSpace(g, **attributes))


def listed(argument: Tensor | None, default: Sequence[int]) -> list[int]:
    """An optional constant argument, such as the axes."""
    return list(default) if argument is None else argument.value.tolist()


@rule("Transpose")
def transpose(op: Builder, g: Tensor, y: Tensor, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return g.transpose(*np.argsort(perm or range(x.ndim)[::-1]).tolist())


@rule("Concat")
def concat(op: Builder, g: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Cotangents:
    return op.Split(g, [x.shape[axis] for x in parts], axis=axis, outputs=len(parts))


@rule("Split", all_outputs=True)
def split(op: Builder, g: list[Tensor | None], y: list[Tensor], *_: Any, axis: int = 0, **__: Any) -> Tensor:
    return op.Concat(*(given or op.zeros(part.shape) for given, part in zip(g, y, strict=True)), axis=axis)


@rule("Slice")
def slice_(
    op: Builder,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    every = listed(axes, range(starts.size)), starts.value.tolist(), listed(steps, [1] * starts.size)
    for axis, start, step in zip(*every, strict=True):
        size = x.shape[axis]
        first = np.clip(start + size * (start < 0), 0, size - 1)
        g = scatter_along(g, op.constant(first + step * np.arange(y.shape[axis])), axis, size)
    return g


@rule("Tile")
def tile(op: Builder, g: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    copies_and_sizes = np.column_stack([repeats.value, x.shape]).ravel().tolist()
    return g.reshape(*copies_and_sizes).sum(range(0, 2 * x.ndim, 2))


@rule("Pad")
def pad(op: Builder, g: Tensor, y: Tensor, x: Tensor, pads: Tensor, *_: Any, mode: str = "constant") -> Cotangents:
    if mode == "constant":
        inside = op.Pad(g, -pads.value)
        return inside, None, lambda: g - op.Pad(inside, pads)
    for axis, widths in enumerate(pads.value.reshape(2, -1).T):
        if widths.any():
            sources = op.Pad(np.arange(x.shape[axis]), widths, mode=mode)
            g = scatter_along(g, sources, axis, x.shape[axis])
    return g


@rule("DepthToSpace")
def depth_to_space(op: Builder, g: Tensor, y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    blocks = g.reshape(*y.shape[:2], x.shape[2], blocksize, x.shape[3], blocksize)
    return blocks.transpose(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4).reshape(*x.shape)
