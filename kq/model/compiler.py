"""Turns a request (these layers, that gradient) into a graph cut to size, and runs it on any number of rows."""

import ctypes
import functools
import gc
import logging
import platform
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np
from cachetools import LRUCache, cached

from kq.autodiff.reverse import QUANTISERS, Rule
from kq.errors import Error
from kq.graph import winograd
from kq.graph.build import SHAPED_BY_DATA, Tensor
from kq.graph.decompose import lowerings
from kq.graph.elastic import is_elastic
from kq.graph.fusions import NOT_ON_CUDA
from kq.graph.inference import MOST_AXES, UNKNOWN
from kq.graph.layers import Layer, LayerIndex
from kq.graph.lower import LOWERINGS
from kq.graph.network import MOST_ROWS, Network, Shapes
from kq.graph.trace import Tap, Tracer
from kq.graph.weights import arrays
from kq.runtime import Device, Feeds, OutOfMemory, Session

log = logging.getLogger("kq")
R = TypeVar("R")

FED = "kq:weight:"
CACHE_BYTES = 1200 * 2**20
LEAST_WORKSPACE, MOST_WORKSPACE = 2 * 2**20, 100 * 2**20  # a guess at the bytes that a session holds besides weights
HEAVY_BYTES = 10 * 2**20  # of weights. With fewer, a collection costs more than it frees
LARGE_MATRIX = 2**16  # values
GRAPH_SHARE, CACHE_SHARE = 1 / 8, 1 / 2  # of a GPU's memory. The rest is for the samples that stay on it


@dataclass(frozen=True)
class Compiled:
    """A session, and the number of rows that it runs at a time."""

    session: Session
    rows: int
    nbytes: int
    is_elastic: bool = False  # whether the session takes fewer rows too
    weights: Feeds = field(default_factory=dict)  # those that the session takes as inputs

    def chunks(self, count: int) -> list[np.ndarray]:
        """Row numbers for each run. The last run is filled up by repeating the last row."""
        if self.is_elastic:
            return np.array_split(
                np.arange(count), max(-(-count // self.rows), min(count, self.session.device.threads))
            )
        padded = np.minimum(np.arange(-(-count // self.rows) * self.rows), count - 1)
        return list(padded.reshape(-1, self.rows))

    def __call__(self, feeds: Feeds, *, summed: int = 0, blank: str = "") -> list[np.ndarray]:
        """Run on any number of rows, and join the results.

        The last `summed` outputs are totals over the rows. The input `blank` is zeroed in the filling rows.
        """
        count = count_of(feeds)
        joined = len(self.session.outputs) - summed
        parts: list[list[np.ndarray]] = []
        totals: list[np.ndarray] = []

        def run(rows: np.ndarray) -> list[np.ndarray]:
            chunk = {name: take(feeds[name], rows) for name in self.session.inputs if name not in self.weights}
            if blank in chunk and (real := rows[-1] - rows[0] + 1) < self.rows:
                chunk[blank][real:] = 0
            return self.session.run({**chunk, **self.weights})

        chunks = self.chunks(count)
        wave = self.session.device.threads if summed else len(chunks)  # a weight's gradient is too large to pile up
        for first in range(0, len(chunks), wave):
            for outputs in self.session.device.map(run, chunks[first : first + wave]):
                parts.append(outputs[:joined])
                totals = list(map(np.add, totals, outputs[joined:])) if totals else outputs[joined:]
        return [*((np.concatenate(x) if len(x) > 1 else x[0])[:count] for x in zip(*parts, strict=True)), *totals]


def count_of(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Some rows of an array, without a copy where they are consecutive."""
    consecutive = (rows[1:] - rows[:-1] == 1).all()
    return np.ascontiguousarray(array[rows[0] : rows[-1] + 1] if consecutive else array[rows])


def with_room(function: Callable[[], R]) -> R:
    """Call again, at half the rows, for as long as the memory runs out. Rows change no number beyond rounding."""
    while True:
        try:
            return function()
        except OutOfMemory as error:
            if not error.can_retry:
                raise


class Request(Protocol):
    """A graph to compile, as a small frozen dataclass, which is also its key in the cache."""

    @property
    def layers(self) -> Sequence[Layer]:
        """All the layers that it reads or replaces."""

    def build(self, draft: "Draft") -> Sequence[Tensor]:
        """The graph's outputs."""


class Compiler:
    """A network on a device, with its most recent sessions."""

    def __init__(self, network: Network, index: LayerIndex, device: Device, rules: Mapping[str, Rule]) -> None:
        self.network, self.index, self.device, self.rules = network, index, device, rules
        self.lender: Compiler | None = None  # whose forward graphs this one uses, with its own weights
        self.methods: dict[Request, str] = {}  # how the gradient is had along each route that has one
        self._most_rows = MOST_ROWS
        room = int(device.memory * CACHE_SHARE) or CACHE_BYTES
        # However large the model, a forward and a backward graph fit together, with the small ones between them.
        cache: LRUCache[Any, Compiled] = LRUCache(room, lambda entry: min(entry.nbytes, room * 2 // 5))
        # Nothing in the cache may hold on to the compiler, so that its sessions go as soon as it does.
        compile_here = functools.partial(Compiler._compile, weakref.proxy(self))
        self._cached = cached(cache, condition=threading.Condition())(compile_here)

    def with_weights(self, changes: Mapping[str, np.ndarray]) -> "Compiler":
        """Its forward passes feed the new weights to graphs that all such copies share, so they compile nothing.

        A weight that is fed is slower than one that was compiled in. So a run, which is long, compiles its own.
        """
        changed = Compiler(self.network.with_constants(changes), self.index, self.device, self.rules)
        may_set_a_shape = any(x.ndim <= 1 and x.size <= MOST_AXES for x in changes.values())  # as Resize's factors do
        if (lender := self.lender or self)._takes_weights and not may_set_a_shape:
            changed.lender = lender
        return changed

    @functools.cached_property
    def rounds(self) -> bool:
        return any(node.op_type in QUANTISERS | {"DequantizeLinear"} for node in self.network.nodes)

    @functools.cached_property
    def _takes_weights(self) -> bool:
        """Whether weights can be inputs. onnxruntime's integer kernels need constants, and so may a shape."""
        return not self.rounds and SHAPED_BY_DATA.isdisjoint(node.op_type for node in self.network.nodes)

    @functools.cached_property
    def _is_elastic(self) -> bool:
        return not self.device.memory and is_elastic(self.network)  # a GPU's memory is planned by shape

    def stretches(self, layers: Sequence[Layer]) -> bool:
        """Whether one graph gives these layers for sequences of any length."""
        return (self.lender or self)._is_elastic and all(layer.batch_axis == 0 for layer in layers)

    def compile(self, request: Request, feeds: Feeds, count: int | None = None) -> Compiled:
        """For `count` rows shaped like `feeds`. By default, for as many as those have."""
        return self._cached(request, *self._sizes(request, feeds, count))

    def briefly(self, request: Request, feeds: Feeds) -> Compiled:
        """As `compile`, for a pass or two a sample.

        Sentences need a graph for each length, and few share one. Such graphs read the large matrices where they lie,
        as a copy for each would take longer than all its runs.
        """
        if not (self._is_elastic and self._takes_weights and (fed := self._matrices)):
            return self.compile(request, feeds)
        rows, shapes = self._sizes(request, feeds)
        return self._feeding(fed, request, min(rows, count_of(feeds)), shapes)

    @functools.cached_property
    def _matrices(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in arrays(self.network.graph).items() if x.ndim == 2 and x.size >= LARGE_MATRIX}

    def forward(self, request: Request, feeds: Feeds, *, elastic: bool = False) -> Compiled:
        """As `compile`, for a request that needs no constant's value and, if `elastic`, no shape."""
        lender, (rows, shapes) = self.lender or self, self._sizes(request, feeds)
        fed = {name: x for name, x in self.network.changes.items() if x is not lender.network.changes.get(name)}
        sizes = (UNKNOWN, tuple((UNKNOWN,) * len(shape) for shape in shapes)) if elastic else (rows, shapes)
        return replace(lender._feeding(fed, request, *sizes), rows=rows, is_elastic=elastic)

    def _feeding(self, weights: Feeds, request: Request, rows: int, shapes: Shapes) -> Compiled:
        """A graph that takes these weights as inputs."""
        compiled = self._cached(request, rows, shapes, frozenset(weights))
        return replace(compiled, weights={FED + name: x for name, x in weights.items()})

    @property
    def notes(self) -> tuple[str, ...]:
        """What loading found that a reader of the results should know."""
        return *self.device.notes, *self.network.notes

    def collect(self) -> None:
        """Free earlier networks of this size. Graphs are cyclic, and their weights do not prompt the collector."""
        if sum(x.const_value.nbytes for x in self.network.graph.initializers.values() if x.const_value) > HEAVY_BYTES:
            gc.collect()
            _return_freed_memory()

    def describe(self, request: Request) -> Sequence[Tensor]:
        """The request's outputs with the tape that leads to them, without the cost of compiling."""
        return request.build(Draft(self, self.network.rows[0], self.network.probe, for_cpu=False))

    def rows_for(self, shapes: Shapes, count: int = MOST_ROWS) -> int:
        """How many of `count` rows this device runs at a time."""
        most = min(count, self._most_rows, (self.lender or self)._most_rows)
        return self.network.rows_for(shapes, most, int(self.device.memory * GRAPH_SHARE))

    def _sizes(self, request: Request, feeds: Feeds, count: int | None = None) -> tuple[int, Shapes]:
        shapes = tuple(feeds[x.name].shape[1:] for x in self.network.inputs)
        for layer in request.layers:
            if layer.batch_axis is None:
                if 1 not in self.network.rows:
                    raise Error(f"The samples cannot be told apart in {layer.name!r}. Choose a neighbouring layer.")
                return 1, shapes
        return self.rows_for(shapes, count or count_of(feeds)), shapes

    def _compile(self, request: Request, rows: int, shapes: Shapes, fed: frozenset[str] = frozenset()) -> Compiled:
        compiled = self._build(request, Draft(self, rows, shapes, not self.device.memory, fed))
        if compiled.nbytes > 2 * MOST_WORKSPACE:
            _return_freed_memory()
        return compiled

    def _build(self, request: Request, draft: "Draft") -> Compiled:
        outputs = request.build(draft)
        op, rows = outputs[0].op, draft.rows
        winograd.rewrite(outputs)
        program, made = op.program(outputs), [x for call in op.behind(outputs)[0] for x in call.outputs]
        op.erase()
        workspace = sum(x.size * x.dtype.itemsize if x.is_static else MOST_WORKSPACE for x in made)
        nbytes = min(LEAST_WORKSPACE + workspace, MOST_WORKSPACE) + 2 * sum(x.nbytes for x in program.weights.values())
        if self.device.memory:
            nbytes += rows * self.network.row_bytes(draft.shapes)
        shrink = functools.partial(Compiler._shrink, draft.compiler, rows)
        return Compiled(Session(program, self.device, shrink=shrink), rows, nbytes)

    def _shrink(self, rows: int) -> bool:
        """`rows` did not fit. However many threads find that out, the rows are halved once."""
        if rows <= self.network.rows[0]:
            return False
        if rows <= self._most_rows:
            self._most_rows = 1 << (rows - 1).bit_length() - 1  # the power of two below
            self._cached.cache_clear()
            log.info(f"The memory ran out at {rows} rows a run. Going on with {self._most_rows}.")
        return True


def _return_freed_memory() -> None:
    """Compiling copies the weights a few times, and glibc would keep all that was freed, graph after graph."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@dataclass(frozen=True)
class Draft:
    """What a request builds on: the network, at a number of rows and a shape for each input."""

    compiler: Compiler
    rows: int
    shapes: Shapes
    for_cpu: bool
    fed: frozenset[str] = frozenset()  # the weights that are inputs

    def trace(
        self, layers: Sequence[Layer], taps: Mapping[str, Tap] | None = None, *, gradient: bool = False
    ) -> Tracer:
        table = lowerings(self.compiler.rules) if gradient else LOWERINGS
        table = table if self.for_cpu else {**table, **NOT_ON_CUDA}
        wanted = [layer.tensor for layer in layers]
        taps = {**{name: functools.partial(_as_input, name) for name in self.fed}, **(taps or {})}
        tracer = self.compiler.network.trace(self.rows, self.shapes, wanted, lowerings=table, taps=taps)
        tracer.op.for_cpu = self.for_cpu
        if self.compiler.rounds:  # coarser arithmetic would move some values across a quantiser's steps
            tracer.op.exact.update(tracer.op.tape)
        return tracer


def _as_input(name: str, weight: Tensor) -> Tensor:
    return weight.op.input(FED + name, weight.shape, weight.dtype)
