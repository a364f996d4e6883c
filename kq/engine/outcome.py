"""Turns what a metric returns into rows, arrays and pictures."""

import dataclasses
import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsBytes

import numpy as np

from kq.errors import Error, listing
from kq.plugin.contract import Metric
from kq.plugin.result import Estimate, PerSample, Quantity

# (layer, name, column of a PerSample or "") -> an array with the samples first
Columns = dict[tuple[str, str, str], np.ndarray]


class Drawing:
    """A picture that is drawn when its bytes are first read, as that can take longer than the measuring."""

    def __init__(self, figure: Callable[[], Any]) -> None:
        self._figure = figure
        self._drawn: bytes | None = None

    def __bytes__(self) -> bytes:
        """Empty if the drawing fails, which must not cost the report."""
        if self._drawn is None:
            try:
                self._drawn = _png(self._figure())
            except Exception as error:
                self._drawn = b""
                warnings.warn(f"A metric's picture could not be drawn: {error!r}", stacklevel=1)
        return self._drawn

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


@dataclass
class Outcome:
    """One metric's finished results for one model."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)  # by layer and name
    pictures: dict[str, SupportsBytes] = field(default_factory=dict)

    def add(self, metric: Metric, results: Mapping[Any, Mapping[str, Any]], other: str = "") -> None:
        """`results` are by layer, or by pair of this model's layer and the `other` model's."""
        partners = Counter(key[0] for key in results if isinstance(key, tuple))
        for key, values in results.items():
            layer, versus = (key[0], f"{other}:{key[1]}") if isinstance(key, tuple) else (key, "")
            for name, value in values.items():
                if name in metric.quantities:
                    for item, one in value.items() if isinstance(value, Mapping) else [("", value)]:
                        estimate = _estimate(one, metric.quantities[name], is_of_two=bool(versus))
                        where = {"layer": layer, "quantity": name, "item": str(item), "versus": versus}
                        self.rows.append(where | dataclasses.asdict(estimate))
                    if partners[layer] < 2 and (isinstance(value, PerSample) or np.ndim(value)):
                        self.arrays[layer, name] = _per_sample(value).columns()["values"].copy()
                elif callable(value) or hasattr(value, "savefig"):
                    self.pictures[f"{name} ({layer})" if layer else name] = (
                        Drawing(value) if callable(value) else _png(value)
                    )
                elif not name.startswith("_"):
                    self.arrays[layer, f"{name} {versus}".strip()] = _array(metric, name, value)

    @classmethod
    def failed(cls, metric: Metric, layers: Iterable[str], reason: str) -> "Outcome":
        outcome = cls()
        outcome.add(metric, dict.fromkeys(layers, dict.fromkeys(metric.quantities, Estimate.undefined(reason))))
        return outcome


def by_layer(metric: Metric, stage: str, scope: str, result: Any) -> dict[Any, dict[str, Any]]:
    """A stage that takes `layers` returns a dict of results for each. Any other returns those of its own scope."""
    nested = not scope and (metric.takes("layers") or metric.takes("layers", stage))
    results = result if nested else {scope: result}
    if not isinstance(results, Mapping) or not all(isinstance(values, Mapping) for values in results.values()):
        shape = "a dict for each layer" if nested else "a dict"
        raise Error(f"{metric.name} must return {shape} with its quantities {listing(metric.quantities)}.")
    return {key: dict(values) for key, values in results.items()}


def to_columns(metric: Metric, results: Mapping[str, Mapping[str, Any]], count: int) -> Columns:
    """A batch's results as plain arrays, which can be stored and joined."""
    columns = {}
    for layer, values in results.items():
        for name, value in values.items():
            parts = value.columns() if isinstance(value, PerSample) else {"": _array(metric, name, value)}
            for part, array in parts.items():
                if array.shape[:1] != (count,) or (name in metric.quantities and array.ndim != 1):
                    raise Error(
                        f"{metric.name} must return one {name!r} for each of the batch's {count} samples, "
                        f"not the shape {array.shape}."
                    )
                columns[layer, name, part] = array
    return columns


def join(pieces: list[tuple[list[int], Columns]], count: int) -> dict[str, dict[str, Any]]:
    """All the batches' results in the samples' order. Sequences of unequal length are filled up with NaN."""
    parts: dict[tuple[str, str], dict[str, np.ndarray]] = {}
    for layer, name, part in pieces[0][1]:
        arrays = [columns[layer, name, part] for _, columns in pieces]
        shapes = {array.shape[1:] for array in arrays}
        dtype = np.result_type(*{array.dtype for array in arrays})
        shape = (count, *map(max, zip(*shapes, strict=True)))
        whole = (
            np.empty(shape, dtype) if len(shapes) == 1 else np.full(shape, np.nan, np.result_type(dtype, np.float32))
        )
        for (indices, _), array in zip(pieces, arrays, strict=True):
            corner: Any = tuple(map(slice, array.shape[1:]))
            whole[(indices, *corner)] = array
        parts.setdefault((layer, name), {})[part] = whole
    results: dict[str, dict[str, Any]] = {}
    for (layer, name), columns in parts.items():
        results.setdefault(layer, {})[name] = columns[""] if "" in columns else PerSample(**columns)
    return results


def _png(figure: Any) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()


def _array(metric: Metric, name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype == object:
        raise Error(f"{metric.name} returned {name!r}, which is neither one of its quantities nor an array.")
    return array


def _per_sample(value: Any) -> PerSample:
    return value if isinstance(value, PerSample) else PerSample(value, reason="the value is not a finite number")


def _estimate(value: Any, quantity: Quantity, *, is_of_two: bool) -> Estimate:
    if isinstance(value, np.ndarray) and value.dtype == bool:
        value = Estimate.of_share(value.sum(), value.size)
    if not isinstance(value, Estimate):
        each = _per_sample(value if isinstance(value, PerSample) else np.atleast_1d(value))
        # A distance between two models, or an amount of information, that is always 0 is exact. It is no rare count.
        is_amount = quantity.unit in ("bits", "nats") or (is_of_two and quantity.bounds != (0, 1))
        value = each.mean(may_be_counts=not is_amount)
    if not math.isfinite(value.value) and value.status != "undefined":
        return Estimate.undefined(value.reason or "the value is not a finite number", value.n)
    return value.within(*quantity.bounds)
