"""The sliding window of a convolution or a pooling, and the three linear maps that it defines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kq.graph.blocked import BLOCK
from kq.graph.build import Tensor


def repeat_pixels(x: Tensor, repeats: Sequence[int]) -> Tensor:
    scales = np.array([1, 1, *repeats], np.float32)
    return x.op.Resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@dataclass(frozen=True)
class Window:
    """Slides over an image and stops at a grid of positions. Each field has one number for each spatial axis."""

    image: np.ndarray
    positions: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray

    @classmethod
    def between(cls, image: Tensor, positions: Tensor, kernel: Sequence[int], attributes: Mapping[str, Any]) -> Self:
        """The window of a node with these attributes."""
        size, count, rank = np.array(image.shape[2:]), np.array(positions.shape[2:]), len(kernel)
        strides, dilations = (np.array(attributes.get(name) or [1] * rank) for name in ("strides", "dilations"))
        auto_pad = attributes.get("auto_pad", "NOTSET")
        if auto_pad.startswith("SAME") or "output_shape" in attributes:
            covered = (count - 1) * strides + (np.array(kernel) - 1) * dilations + 1
            total = np.maximum(covered + attributes.get("output_padding", 0) - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        else:
            before = np.array(attributes.get("pads") or [0] * rank)[:rank] * (auto_pad != "VALID")
        return cls(size, count, np.array(kernel), strides, dilations, before)

    @property
    def reach(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations

    @property
    def after(self) -> np.ndarray:
        """How far the last window overhangs the image. It is negative where that window stops short."""
        return (self.positions - 1) * self.strides + self.reach + 1 - self.image - self.before

    @property
    def attributes(self) -> dict[str, list[int]]:
        pads = [*self.before.tolist(), *np.maximum(self.after, 0).tolist()]
        return {"strides": self.strides.tolist(), "dilations": self.dilations.tolist(), "pads": pads}

    def collect(self, image: Tensor, w: Tensor | np.ndarray, group: int) -> Tensor:
        """From the image to the positions: a convolution."""
        return _crop(image.op.Conv(image, w, group=group, **self.attributes), self.positions)

    def scatter(self, g: Tensor, w: Tensor, group: int) -> Tensor:
        """From the positions back to the image: the transpose of `collect`.

        ConvTranspose says just that. But a Conv on the flipped kernel is a fifth quicker without a stride, and several
        times quicker for a depthwise kernel even though a stride makes it multiply zeros.
        """
        op = g.op
        if w.is_constant:
            g, w = _absorb_factor(g, w)
        pads = np.concatenate([self.reach - self.before, self.reach - self.after - self.strides + 1])
        strided = (self.strides > 1).any()
        depthwise = g.ndim == 4 and g.shape[1] == group and group % BLOCK == 0 and (self.strides <= 2).all()
        if not w.is_constant or (pads < 0).any() or (strided and not depthwise):
            return self._transposed(g, w, group)
        if strided:
            comb = np.zeros(self.positions * self.strides)
            comb[:: self.strides[0], :: self.strides[1]] = 1
            g = repeat_pixels(g, self.strides.tolist()) * comb
        swapped = w.value.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
        flipped = np.flip(swapped, tuple(range(3, swapped.ndim))).reshape(-1, *swapped.shape[2:])
        return op.Conv(g, flipped, group=group, dilations=self.dilations.tolist(), pads=pads.tolist())

    def _transposed(self, g: Tensor, w: Tensor, group: int) -> Tensor:
        """CUDA leaves a ConvTranspose to the CPU unless it pads both ends alike, so any difference is cut off after."""
        pads = np.minimum(self.before, self.after + self.strides - 1)
        attributes = self.attributes | {"pads": pads.tolist() * 2}
        short = np.maximum(pads - self.after, 0).tolist()
        image = g.op.ConvTranspose(g, w, group=group, output_padding=short, **attributes)
        return _crop(image, self.image, self.before - pads)

    def correlate(self, image: Tensor, g: Tensor, group: int) -> Tensor:
        """The gradient of `collect` by its kernel: a convolution in which the samples act as channels.

        A CPU is slow with so large a kernel. It does better to copy the windows out, and take one matrix product.
        """
        if group == 1 and g.op.for_cpu:
            filters, windows = g.moveaxis(1, 0).reshape(g.shape[1], -1), self._windows(image)
            if g.size < g.shape[1] ** 2:  # the channels must move before the kernel, in whichever array is smaller
                windows = windows.moveaxis(2, 1).reshape(filters.shape[1], -1)
                return (filters @ windows).reshape(g.shape[1], -1, *self.kernel.tolist())
            products = filters @ windows.reshape(filters.shape[1], -1)
            return products.reshape(g.shape[1], *self.kernel.tolist(), image.shape[1]).moveaxis(-1, 1)
        (samples, channels), size = image.shape[:2], image.shape[2:]
        stacked = image.reshape(samples, group, channels // group, *size).transpose(2, 1, 0, *range(3, image.ndim + 1))
        attributes = self.attributes | {"strides": self.dilations.tolist(), "dilations": self.strides.tolist()}
        stacked = stacked.reshape(channels // group, group * samples, *size)
        return _crop(g.op.Conv(stacked, g.moveaxis(0, 1), group=group, **attributes), self.kernel).moveaxis(0, 1)

    def _windows(self, image: Tensor) -> Tensor:
        """(samples x positions, kernel, channels). Whatever lies outside the image reads one added pixel of zeros."""
        (samples, channels), rank = image.shape[:2], len(self.image)
        positions, taps = (np.indices(size.tolist()).reshape(rank, -1).T for size in (self.positions, self.kernel))
        pixels = positions[:, None] * self.strides + taps * self.dilations - self.before
        inside = ((pixels >= 0) & (pixels < self.image)).all(axis=2)
        numbers = np.ravel_multi_index(tuple(np.moveaxis(pixels, 2, 0)), self.image.tolist(), "clip")
        rows = image.moveaxis(1, -1).reshape(samples, -1, channels).pad(1, 0, 1)
        return image.op.Gather(rows, np.where(inside, numbers, -1), axis=1).reshape(-1, len(taps), channels)


def _crop(x: Tensor, size: np.ndarray, start: np.ndarray | int = 0) -> Tensor:
    return x if x.shape[2:] == tuple(size) else x.op.Slice(x, start + 0 * size, start + size, list(range(2, x.ndim)))


def _absorb_factor(g: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """Move constant factors per channel from the cotangent into the kernel, which makes BatchNorm free."""
    while product := g.made_by("Mul"):
        inner, factor = product.reads
        sizes = (1,) * (g.ndim - factor.ndim) + factor.shape
        if not factor.is_constant or inner.shape != g.shape or factor.size != sizes[1]:
            break
        g, w = inner, g.op.constant(w.value * factor.value.reshape(-1, *(1,) * (w.ndim - 1)))
    return g, w
