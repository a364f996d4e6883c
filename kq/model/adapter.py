"""The adapter: the only way that a metric touches a network. Arrays in, arrays out."""

import copy
import functools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from kq.autodiff.reverse import Rule
from kq.data import Batch, Samples
from kq.errors import Error, unknown
from kq.graph import weights as parameters
from kq.graph.layers import Layer, LayerIndex, layer_names
from kq.graph.missing import takes_nan
from kq.graph.network import Network
from kq.graph.outline import Operator, outline
from kq.graph.padding import find_padding
from kq.graph.towers import Towers
from kq.graph.trace import behind
from kq.model import passes, repeated, tasks
from kq.model.compiler import Compiled, Compiler, Request, count_of
from kq.model.feeds import checked_feeds
from kq.model.linear import LinearUnits, linear_units
from kq.model.positions import Locator, Positions
from kq.model.writer import Writer, written
from kq.runtime import Device
from kq.signature import DECODER_IDS, Inputs, Signature

if TYPE_CHECKING:
    from kq.noise.step import Distortion

M = TypeVar("M", bound="Model")


class Model:
    """A network that is ready to be measured, with its `layers`, `signature` and `task`.

    `entry`, `logits` and `output` name the input (for text, its embeddings), the scores before any softmax, and the
    output. `x` is an array with its samples first, or a dict or tuple of them. One sample stands for as many copies as
    a cotangent or a `start` value has rows.
    """

    towers: Towers | None = None  # of a model such as CLIP, of which this is the one that is measured

    def __init__(self, compiler: Compiler, name: str) -> None:
        network, index = compiler.network, compiler.index
        self.compiler = compiler  # for kq's own parts. It is no part of the contract with plugins
        self.writer = Writer(compiler, network.card.decoder) if network.card.decoder else None  # nor is this
        self._methods: dict[tuple[str, str | None, str], str] = {}
        self._locator = Locator(network)
        self.name = name or network.card.name or "model"
        self.layers: tuple[Layer, ...] = index.listed
        self.output = index.name_of(index.output)
        self.logits = index.name_of(index.logits)  # the output, before any final softmax
        self.entry = index.entry  # the input, or the embeddings of token ids
        logits = self.layer(self.logits)
        has_classes = network.card.task in ("classification", "multilabel") or (
            not network.card.task and index.head.form != "unit"
        )
        is_flat = not logits.has_positions and None not in logits.shape[1:]
        n_classes = max(2, math.prod(filter(None, logits.shape))) if has_classes and is_flat else None
        main = next(value for value in network.graph.inputs if value.name == network.inputs[0].name)
        padding = find_padding(network, index.output)
        self.signature = Signature(network.inputs, network.card, n_classes, padding, takes_nan(main))

    @classmethod
    def of(cls, network: Network, name: str, device: Device, rules: Mapping[str, Rule]) -> Self:
        return cls(Compiler(network, LayerIndex(network), device, rules), name)

    @property
    def device(self) -> Device:
        return self.compiler.device

    def __repr__(self) -> str:
        return f"<kq.Model {self.name!r}: {len(self.layers)} layers, on {self.device.provider}>"

    @functools.cached_property
    def task(self) -> tasks.Task:
        """What the model is for. Where nothing settles that, its name is "unknown", and it refuses to answer."""
        return tasks.choose(self, None)

    @functools.cached_property
    def partner(self) -> "Model | None":
        """The tower that is not measured, such as CLIP's for text."""
        if self.towers is None:
            return None
        return Model.of(Network(self.towers.other(self.signature.card)), self.name, self.device, self.compiler.rules)

    def given(self, data: Samples) -> Self:
        """The same model, with the task that the data's labels help to settle. Metrics are handed this one."""
        settled = rebuilt(self) if self.compiler.lender else copy.copy(self)
        settled.task = tasks.choose(self, data)
        return settled

    def layer(self, name: str) -> Layer:
        """A layer's shape and the roles of its axes."""
        return self.compiler.index[name]

    def select(self, layers: str | Iterable[str] | None = None) -> list[str]:
        """The layers that names and globs stand for, in depth order. By default, about six block boundaries."""
        return self.compiler.index.select(layers)

    def feeds(self, x: Any, layers: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """All inputs by name. An encoder-decoder that is given no text follows its own, unless no layer reads it."""
        feeds = checked_feeds(self.compiler.network, x)
        if not self.writer or DECODER_IDS in feeds:
            return feeds
        if layers is not None and self.writer.readers.isdisjoint(self.layer(name).tensor for name in layers):
            return self.writer.joined(feeds, [[]] * count_of(feeds))
        return self.writer.joined(feeds, self.writer.own(feeds))

    def predict(self, x: Any, *, start: Mapping[str, ArrayLike] | None = None) -> np.ndarray:
        """The output. With `start={layer: value}`, the model continues from that value in place of the layer's own."""
        return self.activations(x, [self.output], start=start)[self.output]

    def activations(
        self, x: Any, layers: str | Iterable[str], *, start: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, np.ndarray]:
        """The outputs of some layers, from one pass."""
        names = layer_names(layers)
        start = start or {}
        feeds = self._feeds(self.feeds(x, [*names, *start]) if self.writer else x, *start.values())
        request = passes.Forward(self._named(names), started=self._named(start))
        compiled = self.compiler.forward(request, feeds, elastic=not start and self.compiler.stretches(request.layers))
        return dict(zip(names, compiled(self._fed(compiled, feeds, start)), strict=True))

    def answer(
        self, x: Any, *, start: Mapping[str, ArrayLike] | None = None, task: tasks.Task | None = None
    ) -> np.ndarray:
        """The output as the task reads it: logits for classes, labels and tokens, and else the values themselves."""
        start, task = start or {}, task or self.task
        feeds = self._feeds(x, *start.values())
        if not start and self.compiler.stretches(task.layers):
            values = self.activations(feeds, [layer.name for layer in task.layers])
            request: Request = passes.Reading(task, tuple(value.shape[1:] for value in values.values()))
            start = values
        else:
            request = passes.Answer(task.layers, self._named(start), task=task)
        compiled = self.compiler.forward(request, feeds)
        return compiled(self._fed(compiled, feeds, start))[0]

    def scores(self, x: Any, *, start: Mapping[str, ArrayLike] | None = None) -> np.ndarray:
        """A classifier's logits as (samples, classes). A single logit z counts as the two scores 0 and z."""
        return self.answer(x, start=start, task=self._as_classifier)

    def aim(self, batch: Batch, target: tasks.Target = "predicted") -> tasks.Aim:
        """The scalar to explain of each sample's answer, with its gradient."""
        return self.task.aim(self, batch, target)

    def loss(
        self,
        x: Any,
        reference: ArrayLike,
        weights: ArrayLike,
        layer: str,
        values: ArrayLike,
        task: tasks.Task | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The task's loss where the model goes on from a layer's values, and its gradient by those. See `Aim.loss`."""
        feeds, cut, task = self._feeds(x, values), self._named([layer]), task or self.task
        compiled = self.compiler.compile(passes.LossGradient(task.layer, cut, started=cut, task=task), feeds)
        feeds = self._fed(compiled, feeds, {layer: values}, weights)
        losses, gradient = compiled(feeds | {passes.REFERENCE: np.asarray(reference, np.float32)})
        return losses, gradient

    def backward(
        self,
        x: Any,
        cotangent: ArrayLike | None = None,
        *,
        wrt: str | Iterable[str] | None = None,
        start: Mapping[str, ArrayLike] | None = None,
        task: tasks.Task | None = None,
        weights: Mapping[str, np.ndarray] | None = None,
    ) -> passes.Backward:
        """A classifier's scores, their gradient by some layers or weights, and those layers, all from one pass.

        `cotangent` is (samples, classes), and by default picks each sample's predicted class. `wrt` is by default
        `entry`. A weight's gradient is summed over the samples. With a `task`, its answer takes the scores' place.
        `weights` stand in for the model's own on the way back only. They are read once, so do not change them.
        """
        layers, names = self._split(wrt)
        start, task = start or {}, task or self._as_classifier
        if cotangent is None and names:
            raise Error("The gradient of a weight needs a cotangent, with one row for each sample.")
        feeds = self._feeds(x, cotangent, *start.values())
        stand_ins = tuple(passes.StandIn(name, id(array), array) for name, array in (weights or {}).items())
        request = passes.ScoreGradient(
            task.layer,
            self._named(layers),
            names,
            self._named(start),
            stand_ins,
            task=task,
            predicted=cotangent is None,
        )
        compiled = (self.compiler.compile if names or weights else self.compiler.briefly)(request, feeds)
        feeds = self._fed(compiled, feeds, start, cotangent)
        scores, *arrays = compiled(feeds, summed=len(names), blank=passes.COTANGENT)
        gradients = dict(zip([*layers, *names], arrays[len(layers) :], strict=True))
        return passes.Backward(scores, dict(zip(layers, arrays, strict=False)), gradients)

    def backward_each(
        self,
        x: Any,
        cotangents: ArrayLike,
        *,
        start: Mapping[str, ArrayLike] | None = None,
        task: tasks.Task | None = None,
    ) -> np.ndarray:
        """`backward`'s gradient by `entry` for each of several cotangents, which share one forward pass.

        The cotangents are (passes, samples, classes), and the result is (passes, samples, *the shape of `entry`).
        """
        each, start, task = list(np.asarray(cotangents, np.float32)), start or {}, task or self._as_classifier
        if len(each) == 1 or self.device.memory:  # from a GPU, what the forward pass keeps would travel to the host
            return np.stack([self.backward(x, one, start=start, task=task).gradients[self.entry] for one in each])
        feeds, layers = self._feeds(x, each[0], *start.values()), (task.layer, self._named([self.entry]))
        there, back = (
            self.compiler.compile(half(*layers, started=self._named(start), task=task), feeds)
            for half in (repeated.There, repeated.Back)
        )
        return repeated.backward_each(there, back, self._fed(back, self._fed(there, feeds, start), {}, each[0]), each)

    @overload
    def gradient(
        self, x: Any, cotangent: ArrayLike, *, of: str | None = None, wrt: str | None = None
    ) -> np.ndarray: ...
    @overload
    def gradient(
        self, x: Any, cotangent: ArrayLike, *, of: str | None = None, wrt: list[str] | tuple[str, ...]
    ) -> dict[str, np.ndarray]: ...
    def gradient(self, x: Any, cotangent: ArrayLike, *, of: str | None = None, wrt: Any = None) -> Inputs:
        """The vector-Jacobian product of a layer (default: the output) with respect to the input, a layer or a weight.

        For token ids the input is their embeddings. A weight's gradient is summed over the samples. A list for `wrt`
        gives a dict.
        """
        if cotangent is None:
            raise Error("A gradient needs a cotangent: an array shaped like the layer that it is of.")
        layers, weights = self._split(wrt)
        feeds = self._feeds(x, cotangent)
        request = passes.Gradient(of=self.layer(of or self.output), wrt=self._named(layers), weights=weights)
        compiled = self.compiler.compile(request, feeds)
        arrays = compiled(self._fed(compiled, feeds, {}, cotangent), summed=len(weights), blank=passes.COTANGENT)
        if wrt is None or isinstance(wrt, str | Layer):
            return arrays[0]
        results = dict(zip([*layers, *weights], arrays, strict=True))
        return {name: results[name] for name in layer_names(wrt)}

    def distortion(self, x: Any, layer: str, units: np.ndarray, **options: Any) -> "Distortion":
        """The step that the noise solver repeats, for some samples and one layer. `Distortion` has the options."""
        from kq.noise.step import Distortion

        return Distortion(self, x, layer, units, **options)

    def gradient_method(self, layer: str, *, at: str | None = None, gradients: passes.Gradients = "auto") -> str:
        """How a layer's gradient is found: "reverse mode", "straight-through" or "forward passes only"."""
        key = (layer, at, gradients)
        if key not in self._methods:
            site = self.layer(at or self.entry)
            self._methods[key] = passes.gradient_method(self.compiler, self.layer(layer), site, gradients)
        return self._methods[key]

    def positions(self, x: Any, layer: str) -> Positions | None:
        """Where a layer's positions lie in inputs of the size of `x`. None if they form no map of the input."""
        return self._locator.find(
            tuple(value.shape[1:] for value in self.feeds(x, [layer]).values()), self.layer(layer)
        )

    def real_positions(self, x: Inputs, layer: str) -> np.ndarray | None:
        """True outside the padding, shaped to broadcast against the layer. None where it has no padded axis."""
        padding, target, real = self.signature.padding, self.layer(layer), None
        if not (padding or target.written):
            return None
        feeds, main = self.feeds(x, [layer]), self.signature.inputs[0]
        for axis, (role, size) in enumerate(zip(target.axes, target.shape, strict=True)):
            if axis in target.written:
                mask = written(feeds, self.signature.card.decoder)
            elif padding and role == "token" and size == self.layer(main.name).shape[main.axes.index(role)]:
                mask = padding.real(feeds)
            else:
                continue
            along = np.expand_dims(mask, [other for other in range(1, len(target.axes)) if other != axis])
            real = along if real is None else real & along
        return real

    def operators(self, x: Any) -> list[Operator]:
        """What the graph does to inputs of the size of `x`, step by step, up to the answer."""
        shapes = tuple(value.shape[1:] for value in self._feeds(x).values())
        return outline(self.compiler.network, shapes, [layer.tensor for layer in self.task.layers])

    def linear_units(self, data: Samples) -> dict[str, LinearUnits]:
        """For the weight of each convolution and matrix product, how its inputs vary with its outputs on the data."""
        return linear_units(self, data)

    def batch_size(self, x: Any) -> int:
        """How many samples like these the model runs fastest at a time."""
        feeds = self.feeds(x, [])
        return self.compiler.rows_for(tuple(value.shape[1:] for value in feeds.values()))

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The floating-point parameters by name, read-only."""
        return parameters.arrays(self.compiler.network.graph)

    @functools.cached_property
    def trainable(self) -> list[str] | None:
        """The names of the weights that training changes, where the export recorded them."""
        return [name for name in parameters.recorded(self.compiler.network.model) if name in self.weights] or None

    def learned(self, layer: str | None = None) -> list[str]:
        """The names of the learned weights behind the output, or of those in the module that ends on a layer.

        Where the export recorded none, they are all the weights but scalars and batch normalisation's statistics.
        """
        graph = self.compiler.network.graph
        used = self.compiler.index.reads_of(self.layer(layer)) if layer else behind(graph, [self.task.layer.tensor])
        return [name for name in self.trainable or parameters.guessed(graph, self.weights) if name in used]

    def with_weights(self, changes: Mapping[str, ArrayLike]) -> Self:
        """A copy of the model with some weights changed. Such copies share their forward graphs, so each is cheap."""
        arrays = {name: np.array(value, np.float32) for name, value in changes.items()}
        for name, array in arrays.items():
            if name not in self.weights:
                raise unknown("weight", name, self.weights)
            if array.shape != self.weights[name].shape:
                raise Error(f"The weight {name!r} has the shape {self.weights[name].shape}, not {array.shape}.")
        changed = _on(self, self.compiler.with_weights(arrays))
        for array in arrays.values():
            array.flags.writeable = False
        changed.weights = self.weights | arrays
        return changed

    @functools.cached_property
    def _as_classifier(self) -> tasks.Task:
        return tasks.Classification.of(self)

    def _named(self, names: Iterable[str]) -> tuple[Layer, ...]:
        return tuple(map(self.layer, names))

    def _split(self, wrt: str | Iterable[str] | None) -> tuple[list[str], tuple[str, ...]]:
        """The layers and the weights among some names."""
        names = layer_names(self.entry if wrt is None else wrt)
        return [name for name in names if name not in self.weights], tuple(
            name for name in names if name in self.weights
        )

    def _fed(
        self, compiled: Compiled, feeds: dict[str, np.ndarray], start: Mapping[str, ArrayLike], cotangent: Any = None
    ) -> dict[str, np.ndarray]:
        """The feeds, joined by the starting values and the cotangent."""
        given = {passes.START + self.layer(name).tensor: (f"The value for {name!r}", x) for name, x in start.items()}
        given |= {} if cotangent is None else {passes.COTANGENT: ("The cotangent", cotangent)}
        for key, (what, value) in given.items():
            feeds[key], shape = np.asarray(value, np.float32), compiled.session.shapes.get(key)
            if shape is not None and feeds[key].shape != (wanted := (count_of(feeds), *shape[1:])):
                raise Error(f"{what} must have the shape {wanted}, not {feeds[key].shape}.")
        return feeds

    def _feeds(self, x: Any, *alongside: Any) -> dict[str, np.ndarray]:
        """A single sample is repeated to as many rows as the arrays alongside it have."""
        feeds = self.feeds(x)
        if count_of(feeds) == 1 and (rows := max((len(value) for value in alongside if np.ndim(value)), default=0)):
            return {name: np.broadcast_to(array, (rows, *array.shape[1:])) for name, array in feeds.items()}
        return feeds


def rebuilt(model: M, *, device: Device | None = None) -> M:
    """A copy with no graph compiled yet, on the same device or on another."""
    old = model.compiler
    return _on(model, Compiler(old.network, old.index, device or old.device, old.rules))


def _on(model: M, compiler: Compiler) -> M:
    copied = copy.copy(model)
    copied.compiler, copied.writer = compiler, model.writer and Writer(compiler, model.writer.decoder)
    vars(copied).pop("partner", None)
    return copied
