"""The graphs behind the adapter: a forward pass, and a backward pass from a layer or from the answer."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from kq.autodiff.jumps import PartialGradient, first_step
from kq.autodiff.reverse import QUANTISERS, NoGradient, Rule, backward, path
from kq.errors import Error, unknown
from kq.graph.build import Tensor
from kq.graph.layers import Layer
from kq.graph.trace import Tap, Tracer
from kq.model.compiler import Compiler, Draft

if TYPE_CHECKING:
    from kq.model.tasks import Task

COTANGENT, REFERENCE, START = "kq:cotangent", "kq:reference", "kq:start:"
REVERSE_MODE, STRAIGHT_THROUGH, FORWARD_ONLY = "reverse mode", "straight-through", "forward passes only"
Gradients = Literal["auto", "reverse", "forward"]


@dataclass(frozen=True)
class Backward:
    """What one pass there and back finds. The dicts are by name, and `values` holds layers only."""

    scores: np.ndarray
    values: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]


@dataclass(frozen=True)
class Forward:
    """The `fetched` layers, where the `started` ones get their values from outside."""

    fetched: tuple[Layer, ...]
    started: tuple[Layer, ...] = ()

    @property
    def layers(self) -> Sequence[Layer]:
        return *self.fetched, *self.started

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = draft.trace(self.layers, _replaced(self.started))
        return [_value(tracer, layer) for layer in self.fetched]


@dataclass(frozen=True)
class Answer(Forward):
    """A task's answer, from the fetched layers."""

    task: "Task" = field(kw_only=True)

    def build(self, draft: Draft) -> list[Tensor]:
        return [_answer(draft.trace(self.layers, _replaced(self.started)), self.task)]


@dataclass(frozen=True)
class Reading:
    """A task's answer from the values of its layers, which have these shapes for one sample."""

    task: "Task"
    shapes: tuple[tuple[int, ...], ...]

    @property
    def layers(self) -> Sequence[Layer]:
        return self.task.layers

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = draft.trace([draft.compiler.index[draft.compiler.network.inputs[0].name]])
        for layer, shape in zip(self.layers, self.shapes, strict=True):
            tracer.tensors[layer.tensor] = tracer.op.input(START + layer.tensor, (draft.rows, *shape))
        return [_answer(tracer, self.task)]


@dataclass(frozen=True)
class StandIn:
    """An array that takes a constant's place on the way back. A graph serves for as long as it is the same object."""

    name: str
    identity: int
    array: np.ndarray = field(compare=False)

    def on(self, tracer: Tracer) -> tuple[Tensor, Tensor]:
        constants = {name: x for name, x in tracer.tensors.items() if isinstance(x, Tensor) and x.is_constant}
        if self.name not in constants:
            raise unknown("weight", self.name, constants)
        if (own := constants[self.name]).shape != np.shape(self.array):
            raise Error(f"The weight {self.name!r} has the shape {own.shape}, not {np.shape(self.array)}.")
        return own, tracer.op.constant(self.array, own.dtype)


@dataclass(frozen=True)
class Gradient:
    """The vector-Jacobian products of one layer, by other layers and then by weights."""

    of: Layer
    wrt: tuple[Layer, ...]
    weights: tuple[str, ...] = ()
    started: tuple[Layer, ...] = ()
    stand_ins: tuple[StandIn, ...] = ()

    @property
    def layers(self) -> Sequence[Layer]:
        return self.of, *self.wrt, *self.started

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = self._trace(draft)
        y = _value(tracer, self.of)
        return self._gradients(draft, tracer, y, tracer.op.input(COTANGENT, y.shape))

    def _trace(self, draft: Draft) -> Tracer:
        return draft.trace(self.layers, _copied(self.wrt) | _replaced(self.started), gradient=True)

    def _gradients(self, draft: Draft, tracer: Tracer, y: Tensor, cotangent: Tensor) -> list[Tensor]:
        sources = [tracer.tensors[name] for name in (*(layer.tensor for layer in self.wrt), *self.weights)]
        step = first_step(sources, y)
        rules, swaps = draft.compiler.rules, dict(x.on(tracer) for x in self.stand_ins)
        rules = {name: _reading(rule, swaps) for name, rule in rules.items()} if swaps else rules
        gradients = backward(y, cotangent, sources, rules)
        if step:
            message = f"The gradient of {self.of.name!r} leaves out the steps that the model's {step} makes."
            warnings.warn(message, PartialGradient, stacklevel=1)
        return [*map(Layer.samples_first, self.wrt, gradients), *gradients[len(self.wrt) :]]


@dataclass(frozen=True)
class AnswerGradient(Gradient):
    task: "Task" = field(kw_only=True)

    @property
    def layers(self) -> Sequence[Layer]:
        return *self.task.layers, *self.wrt, *self.started


@dataclass(frozen=True)
class ScoreGradient(AnswerGradient):
    """A task's answer, the `wrt` layers' values, and then the gradients."""

    predicted: bool = False  # whether the task's default takes the place of a cotangent

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = self._trace(draft)
        op, y = tracer.op, _answer(tracer, self.task)
        cotangent = self.task.default_cotangent(y) if self.predicted else op.input(COTANGENT, y.shape)
        return [y, *(_value(tracer, x) for x in self.wrt), *self._gradients(draft, tracer, y, cotangent)]


@dataclass(frozen=True)
class LossGradient(AnswerGradient):
    """Each sample's loss against a reference, whose weights come as the cotangent, and then the gradients."""

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = self._trace(draft)
        op, y = tracer.op, _answer(tracer, self.task)
        terms = self.task.loss(y, op.input(REFERENCE, y.shape), op.input(COTANGENT, y.shape))
        losses = terms.sum(range(1, terms.ndim))
        return [losses, *self._gradients(draft, tracer, losses, op.constant(np.ones(draft.rows)))]


@dataclass(frozen=True)
class Route(Gradient):
    """A layer and its sources, where a gradient can be had that sees all that lies between them."""

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = self._trace(draft)
        y, *sources = (tracer.tensors[name] for name in (*(x.tensor for x in (self.of, *self.wrt)), *self.weights))
        if step := first_step(sources, y):
            raise NoGradient(
                f"On the way to {self.of.name!r} the model changes in steps ({step}), which a gradient cannot see. "
                "Choose layers after them, or a noise measure such as sid, with gradients='auto'."
            )
        backward(y, y, sources, draft.compiler.rules)
        return [y, *sources]

    def method(self, compiler: Compiler) -> str:
        if self not in compiler.methods:
            y, *sources = compiler.describe(self)
            rounds = any(call.op_type in QUANTISERS for call in path(sources, y)[0])
            compiler.methods[self] = STRAIGHT_THROUGH if rounds else REVERSE_MODE
        return compiler.methods[self]


def gradient_method(compiler: Compiler, layer: Layer, site: Layer, gradients: Gradients) -> str:
    """Raises where a gradient is asked for and there is none."""
    if gradients != "forward":
        with contextlib.suppress(*([NoGradient] if gradients == "auto" else [])):
            return Route(of=layer, wrt=(site,)).method(compiler)
    return FORWARD_ONLY


def _reading(rule: Rule, swaps: Mapping[Tensor, Tensor]) -> Rule:
    """The same rule, shown other tensors in the place of some inputs."""

    @functools.wraps(rule.function)
    def function(op: Any, g: Any, y: Any, *inputs: Tensor, **attributes: Any) -> Any:
        return rule.function(op, g, y, *(swaps.get(x, x) for x in inputs), **attributes)

    return replace(rule, function=function)


def _value(tracer: Tracer, layer: Layer) -> Tensor:
    return layer.samples_first(tracer.tensors[layer.tensor])


def _answer(tracer: Tracer, task: "Task") -> Tensor:
    return task.read(_value(tracer, task.layer), tracer.tensors)


def _replaced(layers: Sequence[Layer]) -> dict[str, Tap]:
    def started(layer: Layer, x: Tensor) -> Tensor:
        return layer.graph_order(x.op.input(START + layer.tensor, layer.samples_first(x).shape))

    return {layer.tensor: functools.partial(started, layer) for layer in layers}


def _copied(layers: Sequence[Layer]) -> dict[str, Tap]:
    """A copy sets a layer apart from the tensor that it may merely pass on, which can have other uses."""
    return {layer.tensor: lambda x: x.op.Identity(x) for layer in layers}
