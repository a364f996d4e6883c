"""A network's layers: their names, shapes and axes, and the few that stand for its whole depth."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from kq.errors import Error, unknown
from kq.graph import axes, blocks
from kq.graph.build import Tensor
from kq.graph.flow import Flow
from kq.graph.head import find_head
from kq.graph.names import module_names
from kq.graph.network import Network
from kq.graph.trace import behind, reads
from kq.signature import DECODER_IDS, Role

WEIGHTED = axes.CONVOLUTIONS | axes.PRODUCTS | axes.RECURRENCES | {"Loop", "Scan", "Einsum", "Attention"}


@dataclass(frozen=True)
class Layer:
    """A tensor inside the model, with its `name`, its `shape` (None for a free size) and the roles of its `axes`."""

    name: str
    shape: tuple[int | None, ...]
    axes: tuple[Role, ...]
    tensor: str  # its name in the ONNX graph
    depth: float  # the share of the model's weighted operators that come before it
    batch_axis: int | None = field(repr=False)  # in the graph; None where it is merged with another axis
    written: tuple[int, ...] = field(default=(), repr=False)  # the axes that run along a decoder's text

    @property
    def has_positions(self) -> bool:
        return any(size != 1 for size, role in zip(self.shape, self.axes, strict=True) if role in ("spatial", "token"))

    def channels_first(self, x: np.ndarray) -> np.ndarray:
        """An array of this layer with its channels on axis 1, whichever layout the model uses."""
        return np.moveaxis(x, self.axes.index("channel"), 1) if "channel" in self.axes else x[:, None]

    def samples_first(self, x: Tensor) -> Tensor:
        return x.reshape(1, *x.shape) if self.batch_axis is None else x.moveaxis(self.batch_axis, 0)

    def graph_order(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[1:]) if self.batch_axis is None else x.moveaxis(0, self.batch_axis)


class LayerIndex:
    """Every tensor that depends on the input can be a layer. Those with a module's name are the ones listed."""

    def __init__(self, network: Network) -> None:
        self._network = network
        tensors = network.tensors
        self._rows = tensors[network.inputs[0].name].shape[0]
        self._fewer = network.variant(rows=2) if len(network.rows) > 1 else {}
        self._resized = network.variant(resized=True)
        self.head = find_head(network)
        self.output, self.logits = self.head.first, self.head.logits

        self._known: dict[tuple[str, str], Layer] = {}
        self._following: dict[str, set[str]] = {}
        self._producers = {str(value.name): node for node in network.nodes for value in node.outputs}
        varying = {
            name: x for name, x in self._producers.items() if name not in tensors or not tensors[name].is_constant
        }
        self._flow = Flow(network.inputs[0].name, ((name, reads(node)) for name, node in varying.items()))
        self.entry = self._find_entry()
        signal = {*self._flow.distances(self.entry), *network.outputs}
        signal |= {x.name for x in network.inputs if x.dtype.kind == "f" and not axes.is_companion(x.name)}
        for name, node in self._producers.items():  # the branches of further inputs
            if name in tensors and not tensors[name].is_constant and not signal.isdisjoint(reads(node)):
                signal.add(name)
        signal -= self._find_scales()
        self.features = floats = [name for name in self._producers if name in signal and self._is_float(name)]
        self._order = {name: place for place, name in enumerate([*(x.name for x in network.inputs), *self._producers])}
        weighted = (name in self._producers and self._producers[name].op_type in WEIGHTED for name in self._order)
        self._work = dict(zip(self._order, itertools.accumulate(weighted), strict=True))
        self._total_work = max(1, self._work[self.output], self._work[self.head.output])

        names = network.card.layers or module_names(self._producers[name] for name in floats)
        names = {name: tensor for name, tensor in names.items() if self._is_float(tensor)}
        named, ends = set(names.values()), filter(self._is_float, network.outputs) if names else floats
        names |= {tensor: tensor for tensor in ends if tensor not in named}
        # Of the names that share a tensor, the innermost module finished first.
        self._tensors = dict(sorted(names.items(), key=lambda item: (self._order[item[1]], -item[0].count("."))))
        found = map(self.__getitem__, self._tensors)
        self.listed = tuple(x for x in found if self.is_measurable(x) or x.tensor == self.output)
        self._inside = Counter(outer for x in self.listed for outer in _around(x.name))
        self._names: dict[str, list[str]] = {}  # by tensor, the outermost first
        for layer in reversed(self.listed):
            self._names.setdefault(layer.tensor, []).append(layer.name)

    def __getitem__(self, name: str) -> Layer:
        name = layer_name(name)
        return self.of_tensor(self._tensors.get(name, name), name)

    def of_tensor(self, tensor: str, name: str = "") -> Layer:
        """By the graph's own name, which a module that ends elsewhere may bear too."""
        if (key := (tensor, name or tensor)) not in self._known:
            self._known[key] = self._describe(*key)
        return self._known[key]

    def _describe(self, tensor: str, name: str) -> Layer:
        if tensor not in self._order or tensor not in self._network.tensors:
            raise unknown("layer", name, self._tensors, "`kq layers MODEL` lists them.")
        shape = self._network.tensors[tensor].shape
        resized = self._resized.get(tensor, self._network.tensors[tensor]).shape
        sizes = [size if size == other > 0 else None for size, other in zip(shape, resized, strict=False)]
        batch = self._batch_axis(tensor)
        order = [batch, *(axis for axis in range(len(shape)) if axis != batch)]
        if batch is None and self._rows > 1:
            fewer = self._fewer.get(tensor, self._network.tensors[tensor]).shape
            sizes = [
                size if size == other else size and size // self._rows
                for size, other in zip(sizes, fewer, strict=False)
            ]
        roles = self._network.roles(tensor, order)
        depth = min(1, self._work[tensor] / self._total_work)
        own = [axis for axis in order[1:] if axis is not None]
        text = self._network.tensors.get(DECODER_IDS)
        along = (n for n, axis in enumerate(own, 1) if text and sizes[axis] is None and shape[axis] == text.shape[1])
        return Layer(name, (None, *(sizes[axis] for axis in own)), roles, tensor, depth, batch, tuple(along))

    def select(self, patterns: str | Iterable[str] | None) -> list[str]:
        """The layers that names and globs stand for, in depth order."""
        if patterns is None:
            return self.defaults
        chosen: dict[str, Layer] = {}
        for pattern in layer_names(patterns):
            exact = pattern in self._tensors or pattern in self._order
            matches = {} if exact else {x.name: x for x in self.listed if fnmatchcase(x.name, pattern)}
            # 'layer*' means the blocks, and not every module inside them as well.
            outermost = [name for name in matches if not any(outer in matches for outer in _around(name))]
            chosen |= {name: self[name] for name in outermost or [pattern]}
        for layer in chosen.values():
            if not self._is_float(layer.tensor):
                raise Error(
                    f"{layer.name!r} holds no floating-point features that depend on the input. Choose another."
                )
        return sorted(chosen, key=lambda name: self._order[chosen[name].tensor])

    def is_measurable(self, layer: Layer) -> bool:
        """Where views or windows are folded into the batch, the samples are told apart by running each alone."""
        return layer.batch_axis is not None or 1 in self._network.rows

    def depends(self, layer: Layer, on: Layer) -> bool:
        if on.tensor not in self._following:
            steps = ((name, reads(node)) for name, node in self._producers.items())
            self._following[on.tensor] = set(Flow(on.tensor, steps).sources)
        return layer.tensor in self._following[on.tensor]

    def reads_of(self, module: Layer) -> set[str]:
        """The names of the tensors that the module which ends on a layer reads, and no earlier module does."""
        earlier = [x.tensor for x in self.listed if x.depth < module.depth and module.name not in _around(x.name)]
        return behind(self._network.graph, [module.tensor]) - behind(self._network.graph, earlier)

    def name_of(self, tensor: str) -> str:
        """The outermost module that ends on a tensor and is a block, not a wrapper around most of the model."""
        names = self._names.get(tensor, [])
        parts = (name for name in names if self._inside[name] < 0.6 * len(self.listed))
        return next(parts, names[-1] if names else tensor)

    @functools.cached_property
    def defaults(self) -> list[str]:
        """About six block boundaries, evenly along the depth, and the output last."""
        hidden, cuts = [x for x in self.listed if 0 < x.depth < 1 and x.tensor in self._answering], self._cuts()
        if DECODER_IDS in self._network.tensors:  # only the encoder's positions lie on the source
            hidden = [x for x in hidden if x.tensor in cuts and not x.written] or hidden
        ends = blocks.block_ends(
            hidden,
            cuts,
            step=1 / self._total_work,
            joins_paths=lambda x: self._joins_paths(x.tensor),
            only_moves=self._only_moves,
        )
        tensors = dict.fromkeys([*(x.tensor for x in ends), self.logits, self.output])
        return [self.name_of(tensor) for tensor in sorted(tensors, key=self._order.__getitem__)]

    @functools.cached_property
    def blocks(self) -> list[str]:
        """The end of every block, and the logits last: fine enough to say where something went wrong."""
        hidden = [x for x in self.listed if x.depth < 1 and x.tensor in self._answering]
        hidden = [x for x in hidden if x.depth > 0 or self._network.inputs[0].is_token_ids]  # embeddings have weights
        ends = blocks.every_block(hidden, self._cuts(), step=1 / self._total_work, only_moves=self._only_moves)
        tensors = {*(x.tensor for x in ends), self.logits}
        return [self.name_of(tensor) for tensor in sorted(tensors, key=self._order.__getitem__)]

    def bypasses(self, layers: Iterable[Layer], ends: Iterable[Layer]) -> list[list[str]]:
        """For each layer in turn, the features that are made by then, and reach the `ends` without passing it."""
        done: set[str] = set()
        last = [self.head.output, *(x.tensor for x in ends)]
        found, ahead = [], behind(self._network.graph, last).union(last)
        features, live = set(self.features), set[str]()
        for layer in layers:
            done |= (fresh := {layer.tensor, *self._flow.before(layer.tensor, done)})
            live |= fresh & features
            live = {x for x in live if any(y in ahead and y not in done for y in self._flow.readers.get(x, ()))}
            found.append([self.name_of(x) for x in sorted(live - {layer.tensor}, key=self._order.__getitem__)])
        return found

    def complete(self, cuts: Sequence[set[str]], ends: Iterable[Layer]) -> Iterator[bool]:
        """For each set of tensors in turn, whether the earlier sets reach the later and the `ends` only through it."""
        sources = {name: reads(x) for name, x in self._producers.items() if x.op_type not in ("Shape", "Size")}
        last = {x.tensor for x in ends}
        for place, cut in enumerate(cuts):
            waiting = list(reached := last.union(*cuts[place + 1 :]) - cut)
            while waiting:
                waiting += (fresh := set(sources.get(waiting.pop(), ())) - reached - cut)
                reached |= fresh
            yield all(map(reached.isdisjoint, cuts[:place]))

    @functools.cached_property
    def _answering(self) -> set[str]:
        return self._flow.before(self.head.output)

    def _only_moves(self, layer: Layer) -> bool:
        return self._producers[layer.tensor].op_type in ("Pad", "Transpose")

    def _joins_paths(self, tensor: str) -> bool:
        """Whether it is a residual sum, or the activation or normalisation of one."""
        near = [tensor, *self._flow.sources[tensor]]
        return any(len(self._flow.sources[x]) > 1 and self._producers[x].op_type == "Add" for x in near)

    def _cuts(self) -> set[str]:
        return set(self._flow.cuts(self.entry, self.head.output))

    def _find_entry(self) -> str:
        """Where noise can enter: the input, or the first floats that integers are turned into, such as embeddings."""
        main = self._network.inputs[0]
        if main.dtype.kind == "f":
            return main.name
        shape = self._network.tensors[main.name].shape
        distance = self._flow.distances(main.name)
        floats = [name for name in distance if self._is_float(name) and name != main.name]
        looked_up = [name for name in floats if main.is_token_ids and self._network.tensors[name].shape[:-1] == shape]
        return min(looked_up or floats or [main.name], key=distance.__getitem__)

    def _find_scales(self) -> set[str]:
        """What a dynamic quantiser works out besides its codes. These vary with the input, but are no features."""
        scales: set[str] = set()
        for name, node in self._producers.items():
            sources = self._flow.sources.get(name, set())
            if (node.op_type == "DynamicQuantizeLinear" and name != node.outputs[0].name) or set() < sources <= scales:
                scales.add(name)
        return scales

    def _is_float(self, name: str) -> bool:
        tensor = self._network.tensors.get(name)
        return tensor is not None and tensor.dtype.kind == "f" and not tensor.is_constant

    def _batch_axis(self, name: str) -> int | None:
        shape = self._network.tensors[name].shape
        fewer = self._fewer[name].shape if name in self._fewer else None
        found = [axis for axis, size in enumerate(shape) if size == self._rows and (not fewer or fewer[axis] == 2)]
        return next(iter(found), None) if fewer else self._network.batch_axis(name, found)


def layer_name(layer: object) -> str:
    """A layer is given by its name, or as the object that the model lists."""
    if not isinstance(layer, str | Layer):
        raise Error(f"A layer is given by its name, not as {layer!r}. `kq layers MODEL` and model.layers list them.")
    return layer if isinstance(layer, str) else layer.name


def layer_names(layers: object) -> list[str]:
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    names = [layer_name(layer) for layer in (layers if several else [layers])]  # type: ignore[attr-defined]
    if not names:
        raise Error("No layer was given. Name at least one.")
    return names


def _around(name: str) -> list[str]:
    """The names of the modules that one would lie inside."""
    return [name[: mark.start()] for mark in re.finditer(r"[./]", name)]
