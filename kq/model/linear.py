"""How the input of each linear unit varies with its output, over a data set."""

import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from kq.autodiff.reverse import Rule, backward, path
from kq.data import Samples
from kq.errors import Error
from kq.graph.build import Call, Tensor
from kq.graph.layers import Layer
from kq.graph.trace import Tracer
from kq.model.compiler import Draft, take
from kq.runtime import Feeds

if TYPE_CHECKING:
    from kq.model.adapter import Model

T = TypeVar("T", Tensor, np.ndarray)
REAL, MEAN = "kq:real", "kq:mean:"
LINEAR = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# An exporter may fold these into the weights before them, where all their other arguments are constant.
FOLDABLE = {"BatchNormalization", "Mul", "Add", "Sub", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class LinearUnits:
    """The units that share one weight. The covariance has its shape, and the other two broadcast against it."""

    covariance: np.ndarray  # of each weight's input with its unit's output
    variance: np.ndarray  # of each unit's output
    gain: np.ndarray  # the fixed factor that follows each unit, such as a batch normalisation's


@dataclass(frozen=True)
class Sums:
    """For each named weight, totals over samples and positions: of its units' outputs, or around their means."""

    layers: tuple[Layer, ...]
    source: str
    names: tuple[str, ...]
    is_padded: bool
    is_centred: bool = False

    def build(self, draft: Draft) -> list[Tensor]:
        tracer = draft.trace(self.layers, gradient=True)
        op, terms = tracer.op, defaultdict(list)
        real = op.input(REAL, (draft.rows, draft.shapes[0][0])) if self.is_padded else None
        mean = functools.cache(lambda name, size: op.input(MEAN + name, (size,)))
        for name, call, end in _linear_calls(tracer, self.source, self.layers[0].tensor):
            if name in self.names:
                terms[name].append(self._totals(call, end, real, functools.partial(mean, name), draft.compiler.rules))
        unused = [[op.constant(0.0)] * (2 if self.is_centred else 3)]  # as in a branch that this size does not take
        return [x for name in self.names for x in _added(terms[name] or unused)]

    def _totals(
        self, call: Call, end: Tensor, real: Tensor | None, mean: Callable[[int], Tensor], rules: Mapping[str, Rule]
    ) -> list[Tensor]:
        """The count, the outputs and the gains; or around the means, the products with the inputs and the squares."""
        y, (x, w, *_) = call.outputs[0], call.reads
        axis = 1 if call.op_type.startswith("Conv") else y.ndim - 1 if w.ndim > 1 else None
        op, rest = y.op, [1 if at == axis else size for at, size in enumerate(y.shape)]
        real = real.reshape(*rest) if real is not None and real.size == math.prod(rest) else None

        def masked(values: Tensor) -> Tensor:
            return values if real is None else values * real

        def total(values: Tensor) -> Tensor:
            sums = values.sum(at for at in range(y.ndim) if at != axis)
            return sums.reshape(*(sums.size if at == _unit_axis(call) else 1 for at in range(w.ndim)))

        if not self.is_centred:
            ones = masked(op.constant(np.ones(rest)))
            gains = ones if end is y else masked(backward(end, op.constant(np.ones(end.shape)), [y], rules)[0])
            return [total(ones), total(masked(y)), total(gains)]
        shape = np.floor_divide(y.shape, rest).tolist()
        centred = masked(y - mean(math.prod(shape)).reshape(*shape))
        products = rules[call.op_type].function(op, centred, y, x, w, **call.attributes)[1]()
        return [products / call.attributes.get("alpha", 1.0) ** 2, total(centred * centred)]


def linear_units(model: "Model", data: Samples) -> dict[str, LinearUnits]:
    """In two passes: products with outputs that are already centred keep their precision."""
    if model.writer:
        raise Error("The statistics of linear units cannot leave out a decoder's padding. Choose another metric.")
    layers, entry = tuple(model.task.layers), model.layer(model.entry).tensor
    names = tuple(dict.fromkeys(name for name, *_ in _linear_calls(_trace(model, data), entry, layers[0].tensor)))
    if not names:
        return {}
    request = Sums(layers, entry, names, bool(model.signature.padding))
    first = _totals(model, data, request, {})
    counts, outputs, gains = (first[part::3] for part in range(3))
    means = {MEAN + name: (total / count).ravel() for name, count, total in zip(names, counts, outputs, strict=True)}
    second = _totals(model, data, replace(request, is_centred=True), means)
    return {
        name: LinearUnits(*(x / count.item() for x in sums))
        for name, count, *sums in zip(names, counts, second[::2], second[1::2], gains, strict=True)
    }


def _trace(model: "Model", data: Samples) -> Tracer:
    feeds = model.feeds(data.longest().inputs)
    network = model.compiler.network
    draft = Draft(model.compiler, network.rows[0], tuple(feeds[x.name].shape[1:] for x in network.inputs), False)
    return draft.trace(model.task.layers, gradient=True)


def _totals(model: "Model", data: Samples, request: Sums, means: Feeds) -> list[np.ndarray]:
    """Padded samples run alone, so that their axes are plain."""
    padding, threads = model.signature.padding, model.device.threads
    size = 1 if padding else model.batch_size(data.batch([0]).inputs)
    groups, alike = data.groups(size, np.argsort(data.ids)), Counter(data.shapes)

    def sums_of(group: list[int]) -> Iterator[list[np.ndarray]]:
        """Copies of its last sample fill a short run. A run of only those tells what to take off again."""
        feeds = model.feeds(data.batch(group).inputs)
        feeds |= {REAL: padding.real(feeds).astype(np.float32)} if padding else {}
        compiled = model.compiler.compile(request, feeds, min(size, alike[data.shapes[group[0]]]))

        def run(rows: np.ndarray) -> list[np.ndarray]:
            return compiled.session.run({name: take(x, rows) for name, x in feeds.items()} | dict(means))

        yield from map(run, compiled.chunks(len(group)))
        if spare := -len(group) % compiled.rows:
            yield [x * (-spare / compiled.rows) for x in run(np.full(compiled.rows, len(group) - 1))]

    shares = [groups[first::threads] for first in range(min(threads, len(groups)))]
    return _added(model.device.map(lambda share: _added(x for group in share for x in sums_of(group)), shares))


def _added(terms: Iterable[list[T]]) -> list[T]:
    return functools.reduce(lambda total, term: list(map(operator.add, total, term)), terms)


def _linear_calls(tracer: Tracer, source: str, answer: str) -> Iterator[tuple[str, Call, Tensor]]:
    """Each weight's name, its operator, and the last tensor that is only that operator's output scaled and shifted."""
    names = {x: name for name, x in tracer.tensors.items() if isinstance(x, Tensor) and x.is_constant}
    calls, _ = path([tracer.tensors[source]], tracer.tensors[answer])
    uses, reader = Counter(x for call in calls for x in call.reads), {x: call for call in calls for x in call.reads}
    roles: dict[Tensor, int] = {}
    for call in calls:
        is_mixed = call.op_type == "ConvTranspose" and call.attributes.get("group", 1) > 1  # no axis holds its units
        if call.op_type not in LINEAR or call.reads[1] not in names or is_mixed:
            continue
        end = call.outputs[0]
        while uses[end] == 1 and reader[end].op_type in FOLDABLE and _varying(reader[end]) == 1:
            end = reader[end].outputs[0]
        if roles.setdefault(call.reads[1], _unit_axis(call)) == _unit_axis(call):  # a weight may also serve transposed
            yield names[call.reads[1]], call, end


def _varying(call: Call) -> int:
    return sum(not x.is_constant for x in call.reads)


def _unit_axis(call: Call) -> int:
    """Of the weight."""
    is_first = call.op_type == "Conv" or call.attributes.get("transB")
    return 0 if is_first else 1 if call.op_type == "ConvTranspose" else call.reads[1].ndim - 1
