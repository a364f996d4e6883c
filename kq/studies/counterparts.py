"""Finds the tensors of two models that hold the same features, by running both on one sample."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kq.errors import Error
from kq.graph.build import Tensor
from kq.graph.layers import Layer
from kq.graph.network import trial_feeds
from kq.graph.quantised import UNQUANTISED
from kq.model import Model
from kq.model.compiler import Draft
from kq.model.feeds import checked_feeds
from kq.signature import Inputs

Probes = tuple[Inputs, Inputs]  # one sample, for a model and for the reference

# Distances are shares of the reference's own spread, so that unrelated features lie about 1.4 apart.
EQUAL, CLOSE, RELATED = 1e-3, 0.5, 1.0
AS_NEAR, ABOUT_AS_NEAR, NEARER, FAR_NEARER = 1.05, 1.5, 3, 20  # ratios of two distances
SAME_DEPTH = 0.1
MOST_VALUES = 2048  # of a tensor, to compare it by


@dataclass(frozen=True)
class Distances:
    """From each of a model's tensors to each of the reference's of the same size, in the layout that fits best."""

    own: list[str]
    theirs: list[str]
    table: np.ndarray

    def of(self, tensor: str) -> dict[str, float]:
        return dict(zip(self.theirs, self.table[self.own.index(tensor)], strict=True))

    def to(self, tensor: str) -> dict[str, float]:
        """Those of the model's tensors that lie nearer to this one of the reference's than to any other."""
        column = self.table[:, self.theirs.index(tensor)]
        is_mutual = column <= AS_NEAR * self.table.min(axis=1) + EQUAL / 10
        return {self.own[row]: column[row] for row in np.flatnonzero(is_mutual & (column < RELATED))}


class Counterparts:
    """Compares the `wanted` layers of the reference with all the tensors of a model, listed or not."""

    def __init__(self, model: Model, reference: Model, wanted: Iterable[str], probes: Probes) -> None:
        self._model, self._reference = model, reference
        self._ends = {model.layer(name).tensor for name in model.select()}
        block_ends = [x for x in map(reference.layer, reference.select()) if x.depth > 0]
        own_sizes, self._sizes = _sizes(model, probes[0]), _sizes(reference, probes[1])
        sought = {self._sizes.get(x.tensor) for x in (*block_ends, *map(reference.layer, wanted))}
        shared = {size for size in own_sizes.values() if size in sought}
        own = _sampled(model, probes[0], {x: n for x, n in own_sizes.items() if n in shared}, any_layout=True)
        theirs = _sampled(reference, probes[1], {x: n for x, n in self._sizes.items() if n in shared}, any_layout=False)
        self._distances = {size: _distances(own[size], theirs[size]) for size in shared}
        self.is_conversion = self._is_conversion(block_ends)

    def of(self, name: str) -> list[str]:
        """The names in the model for a layer of the reference, the best first. There may be none."""
        layer, model = self._reference.layer(name), self._model
        near = self._near(layer)
        if not self.is_conversion:  # two models may still share their first layers
            near = {x: far for x, far in near.items() if far < EQUAL and self._as_deep(x, layer)}
        least = min(near.values(), default=math.inf)
        named = [x for x in model.layers if x.tensor in near]

        def rank(own: Layer) -> tuple[float, ...]:
            return (
                own.has_positions != layer.has_positions,
                round(abs(own.depth - layer.depth), 6),  # untrained residual blocks may pass their input on as it is
                own not in named,
                len(own.shape) != len(layer.shape),
                own.tensor not in self._ends,
                round(near[own.tensor], 4),
                own.name != model.compiler.index.name_of(own.tensor),
            )

        found = (x for x in (*named, *map(model.layer, near)) if near[x.tensor] <= ABOUT_AS_NEAR * least + EQUAL / 10)
        namesake = [name] if self._has_namesake(layer, least) else []
        return list(dict.fromkeys([*namesake, *(x.name for x in sorted(found, key=rank))]))

    def _has_namesake(self, layer: Layer, least: float) -> bool:
        """Whether the model's layer of this name is its counterpart.

        The values can rule that out, as where an exporter has folded a normalisation into the convolution before it.
        """
        try:
            own = self._model.layer(layer.name)
            self._model.select(own.name)
        except Error:
            return False
        if own.has_positions != layer.has_positions:
            return False
        if not self.is_conversion:
            return True
        row = next((x.of(own.tensor) for x in self._distances.values() if own.tensor in x.own), {})
        far, nearest = row.get(layer.tensor, math.inf), min(row.values(), default=math.inf)
        is_anothers = nearest < CLOSE and far > NEARER * nearest + EQUAL / 10
        return not is_anothers and far <= FAR_NEARER * least + EQUAL / 10

    def _near(self, layer: Layer) -> dict[str, float]:
        distances = self._distances.get(self._sizes.get(layer.tensor, 0))
        return distances.to(layer.tensor) if distances else {}

    def _as_deep(self, tensor: str, layer: Layer) -> bool:
        return abs(self._model.layer(tensor).depth - layer.depth) < SAME_DEPTH

    def _is_conversion(self, block_ends: list[Layer]) -> bool:
        """Most blocks have a counterpart, and the model is not just a longer or shorter one that starts alike."""
        close = {x: [own for own, far in self._near(x).items() if far < CLOSE] for x in block_ends}
        hidden = [x for x in block_ends if x.depth < 1]
        found = [x for x in hidden if close[x]]
        ends_alike = any(self._as_deep(own, x) for x in block_ends if x.depth == 1 for own in close[x])
        keeps_pace = all(any(self._as_deep(own, x) for own in close[x]) for x in found)
        return 2 * len(found) >= len(hidden) and (ends_alike or (keeps_pace and bool(found)))


def random_probes(model: Model, reference: Model) -> Probes:
    """Where there is no data. The model gets the reference's values, with its channels moved, wherever they fit."""
    own, theirs = (trial_feeds(x.inputs, 1, x.probe) for x in (model.compiler.network, reference.compiler.network))
    for x, y in zip(model.signature.inputs, reference.signature.inputs, strict=False):
        values = theirs.get(x.name, theirs[y.name])
        if len(x.axes) == len(y.axes) and "channel" in x.axes and "channel" in y.axes:
            values = np.moveaxis(values, y.axes.index("channel"), x.axes.index("channel"))
        with contextlib.suppress(Error):
            own = checked_feeds(model.compiler.network, own | {x.name: values})
    return own, theirs


def _sizes(model: Model, probe: Inputs) -> dict[str, int]:
    """How many values each tensor that could be a layer has for one sample."""
    network, index = model.compiler.network, model.compiler.index
    feeds, rows = model.feeds(probe), network.rows[0]
    tensors = network.survey(rows, tuple(feeds[x.name].shape[1:] for x in network.inputs))
    kept = (
        x
        for x in index.features
        if x in tensors and tensors[x].size > 0 and tensors[x].is_static and not x.endswith(UNQUANTISED)
    )
    return {x: tensors[x].size // rows for x in kept if rows == 1 or model.layer(x).batch_axis is not None}


@dataclass(frozen=True)
class Excerpts:
    """Each layer's values at a few fixed places, as (samples, layouts, places). Whole layers would fill the memory."""

    layers: tuple[Layer, ...]
    any_layout: bool  # whether to look also with each axis moved elsewhere, as another framework may have it

    def build(self, draft: Draft) -> list[Tensor]:
        tensors = draft.trace(self.layers).tensors
        features = (layer.samples_first(tensors[layer.tensor]) for layer in self.layers)
        return [x.op.Gather(x.reshape(draft.rows, -1), self._places(x.shape[1:]), axis=1) for x in features]

    def _places(self, shape: tuple[int, ...]) -> np.ndarray:
        sides, size = np.array([side for side in shape if side > 1] or [1]), math.prod(shape)
        chosen = np.random.default_rng(0).choice(size, min(size, MOST_VALUES), replace=False)
        orders = {tuple(range(len(sides)))}
        for axis, place in itertools.permutations(range(len(sides)), 2) if self.any_layout else ():
            orders.add(tuple(np.insert(np.delete(np.arange(len(sides)), axis), place, axis)))
        coordinates = (np.array(np.unravel_index(chosen, sides[[*x]]))[np.argsort(x)] for x in sorted(orders))
        return np.stack([np.ravel_multi_index(tuple(x), sides) for x in coordinates])


def _sampled(
    model: Model, probe: Inputs, sizes: dict[str, int], *, any_layout: bool
) -> dict[int, dict[str, np.ndarray]]:
    """By size and name."""
    found: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    if sizes:
        feeds = model.feeds(probe)
        compiled = model.compiler.compile(Excerpts(tuple(map(model.layer, sizes)), any_layout), feeds)
        for (name, size), x in zip(sizes.items(), compiled(feeds), strict=True):
            found[size][name] = np.nan_to_num(x[0], posinf=0, neginf=0).astype(float)
    return found


def _distances(own: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> Distances:
    targets = np.concatenate(list(theirs.values()))
    squares = np.square(targets).sum(axis=1)
    variations = np.maximum(targets.var(axis=1) * targets.shape[1], 1e-4 * squares + math.ulp(1))
    apart = [(np.square(x).sum(axis=1)[:, None] - 2 * x @ targets.T + squares).min(axis=0) for x in own.values()]
    table = np.where(squares > 0, np.sqrt(np.maximum(apart, 0) / variations), np.inf)  # zeros are like any other zeros
    return Distances(list(own), list(theirs), table)
