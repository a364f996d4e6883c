"""A loaded graph, and what trying it out shows: how it batches, and the shape of each tensor."""

import contextlib
import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from kq.errors import Error
from kq.graph import alone, axes, weights
from kq.graph.build import Builder, Call, Tensor
from kq.graph.lineage import Lineage
from kq.graph.lower import LOWERINGS
from kq.graph.trace import Lowering, Tap, Tracer, needed
from kq.graph.trials import trial_feeds, trial_session
from kq.runtime import Program
from kq.signature import CARD_KEY, Card, Input, Role, is_decoders

Shapes = tuple[tuple[int, ...], ...]  # one sample's shape for each input

MOST_ROWS = 256
CACHED_VALUES = 300_000  # about what a core's own cache holds
GPU_VALUES = 2**24  # in a typical tensor: ample work for all of a GPU's cores
SIZES_FOR_FREE_AXES = {"spatial": (224, 256, 32, 64), "token": (16, 24, 4000, 4800), "channel": (3, 1)}
SIZES_FOR_VOLUMES = (16, 32, 64, 96)


class Network:
    """Tries the graph once, so that a model that cannot run is refused before any work."""

    notes: tuple[str, ...] = ()  # what the trials found that a reader of the results should know
    changes: Mapping[str, np.ndarray] = {}  # the constants in which a copy differs from the network that was loaded

    def __init__(self, model: ir.Model, example: Mapping[str, tuple[int, ...]] | None = None) -> None:
        for value in model.graph.inputs:
            if not _has_samples(value, model.graph.inputs[0]) or value.dtype in (None, ir.DataType.STRING):
                raise Error(
                    f"The model's input {value.name!r} is not an array of numbers with a batch axis and at least one "
                    "other. Export it so, with any settings fixed as constants."
                )
        if not model.graph.inputs:
            raise Error("The model has no input. Export it again with an example.")
        weights.separate(model)
        self._describe(model)
        self._settle(*self._find_shapes_that_run(self._completed(example or {})))

    def __getstate__(self) -> tuple[Any, ...]:
        """A graph's objects cannot be pickled, so it travels as ONNX, with what the trials found."""
        return Program.of(self.model), self.probe, self.rows

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        program, probe, rows = state
        self._describe(program.to_model())
        self._settle(probe, rows)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _describe(self, model: ir.Model) -> None:
        self._loaded, self.input_names = model, [str(value.name) for value in model.graph.inputs]
        self.card = Card.from_json(model.metadata_props.get(CARD_KEY, "{}"))
        main, *others = sorted(map(axes.describe, self.graph.inputs), key=lambda x: axes.is_companion(x.name))
        self._declared = self.card.axes or (axes.of_sound(main) if self.card.sample_rate else ())
        self.inputs = (axes.declared(main, self._declared) if self._declared else main, *others)
        self.outputs = [str(value.name) for value in self.graph.outputs]
        self.nodes = needed(self.graph, self.outputs)
        self._surveys: dict[tuple[int, Shapes], dict[str, Tensor]] = {}

    @functools.cached_property
    def model(self) -> ir.Model:
        model = self._loaded.clone() if self.changes else self._loaded
        for name, array in self.changes.items():
            model.graph.initializers[name].const_value = ir.tensor(array, name=name)
        return model

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def _completed(self, example: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Sound is tried at half a second, and a decoder's text at a length of its own, which shows in the layers."""
        main, rate = self.inputs[0], self.card.sample_rate
        sound = {x.name: tuple(size or rate // 2 for size in x.shape[1:]) for x in self.inputs if rate}
        length = 11 if 7 in example.get(main.name, ()) else 7
        texts = {x.name: (x.shape[1] or length,) for x in self.inputs if is_decoders(x.name)}
        return {**sound, **example, **texts}

    def _settle(self, probe: Shapes, rows: range) -> None:
        self.probe, self.rows = probe, rows
        self.tensors = self.survey(self.rows[-1] if len(self.rows) == 1 else 3, self.probe)
        self._lineage = Lineage([self.tensors[x.name] for x in self.inputs])
        declared = self.inputs[: bool(self._declared)]
        self.inputs = (*declared, *(axes.measured(x, self._lineage) for x in self.inputs[len(declared) :]))
        sizes = [x.size for x in self.tensors.values() if not x.is_constant]
        self._growth = np.percentile(sizes, 90) / self.tensors[self.inputs[0].name].size
        self._total_growth = sum(map(abs, sizes)) / self.tensors[self.inputs[0].name].size

    def roles(self, tensor: str, order: Sequence[int | None]) -> tuple[Role, ...]:
        """The roles of a tensor's axes in an order that has the samples first, or None where they share an axis."""
        return axes.of_layer(self.tensors[tensor], order, self._lineage, self.inputs)

    def batch_axis(self, tensor: str, candidates: Sequence[int]) -> int | None:
        """Of the axes that are as long as the batch, the one that holds the samples."""
        return axes.of_samples(self.tensors[tensor], candidates, self._lineage)

    def trace(
        self,
        rows: int,
        shapes: Shapes,
        wanted: Sequence[str],
        *,
        lowerings: Mapping[str, Lowering] = LOWERINGS,
        taps: Mapping[str, Tap] | None = None,
    ) -> Tracer:
        """The graph up to the wanted tensors, on a new builder."""
        op = Builder(self.model.opset_imports)
        feeds = {
            x.name: op.input(x.name, (rows, *shape), x.dtype) for x, shape in zip(self.inputs, shapes, strict=True)
        }
        tracer = Tracer(op, lowerings, taps or {})
        tracer.run(
            self.graph, [feeds[str(x.name)].astype(x.dtype.numpy()) for x in self.graph.inputs if x.dtype], wanted
        )
        return tracer

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the graph and its weights."""
        return weights.digest(self.model)

    def with_constants(self, arrays: Mapping[str, np.ndarray]) -> Self:
        changed = copy.copy(self)
        for name in ("model", "digest"):
            vars(changed).pop(name, None)
        changed.changes, changed._surveys = {**self.changes, **arrays}, {}
        return changed

    def row_bytes(self, shapes: Shapes) -> int:
        """The memory for one row, were every tensor and its gradient kept."""
        return math.ceil(2 * 4 * self._total_growth * math.prod(shapes[0]))

    def rows_for(self, shapes: Shapes, samples: int = MOST_ROWS, gpu_bytes: int = 0) -> int:
        """How many rows to run at a time. It is a power of two, to reuse graphs.

        A core takes as many as stay in its cache. A GPU takes as many as keep it busy and fit in `gpu_bytes`.
        """
        per_row = max(self._growth * math.prod(shapes[0]), 1)
        room = min(GPU_VALUES / per_row, gpu_bytes / self.row_bytes(shapes)) if gpu_bytes else CACHED_VALUES / per_row
        fitting = 2 ** max(0, math.floor(math.log2(room)))
        return max(self.rows[0], min(fitting, 2 ** math.ceil(math.log2(samples)), self.rows[-1]))

    def variant(self, *, rows: int | None = None, resized: bool = False) -> dict[str, Tensor]:
        """The tensors at another batch size, or at other sizes of the free axes. Empty where that cannot be traced."""
        shapes = tuple(
            tuple(size * 2 if resized and free is None else size for size, free in zip(shape, x.shape[1:], strict=True))
            for x, shape in zip(self.inputs, self.probe, strict=True)
        )
        with contextlib.suppress(Error):
            if rows or shapes != self.probe:
                return self.survey(rows or self.tensors[self.inputs[0].name].shape[0], shapes)
        return {}

    def survey(self, rows: int, shapes: Shapes) -> dict[str, Tensor]:
        """Every tensor by name. All callers share the one trace, so none may add to it."""
        if (rows, shapes) not in self._surveys:
            tensors = self.trace(rows, shapes, self.outputs).tensors
            self._surveys[rows, shapes] = {name: x for name, x in tensors.items() if isinstance(x, Tensor)}
        return self._surveys[rows, shapes]

    def _tape(self, rows: int, shapes: Shapes) -> list[Call]:
        return self.survey(rows, shapes)[self.inputs[0].name].op.tape

    def _find_shapes_that_run(self, example: Mapping[str, tuple[int, ...]]) -> tuple[Shapes, range]:
        """Exporters declare a fixed batch that could be any, and a free batch that is fixed, so only a run tells."""
        declared = self.graph.inputs[0].shape[0] if self.graph.inputs[0].shape else None
        fixed = [declared] if isinstance(declared, int) and declared > 0 else [1, 2, 3, 4, 8, 16, 32, 64]
        errors = []
        self._mixing: set[Shapes] = set()  # the sizes at which a sample's output was seen to depend on its batch
        if self._steps_along_the_batch(tuple(example.get(x.name) or _guess(x, 0) for x in self.inputs)):
            raise Error(
                "The model takes its time steps first, and kq needs the samples first. Export it with batch_first=True."
            )
        guesses = (tuple(example.get(x.name) or _guess(x, attempt) for x in self.inputs) for attempt in range(4))
        for shapes in dict.fromkeys(guesses):
            with contextlib.suppress(Error):
                self._try(3, shapes)
                if self._follows_the_batch(shapes):
                    return shapes, range(1 if self._keeps_rank_alone(shapes) else 2, MOST_ROWS + 1)
            for rows in fixed:
                try:
                    self._try(rows, shapes)
                except Error as error:
                    errors.append(error)
                    continue
                if rows == 1 and shapes in self._mixing:
                    (alone.require_responsive if declared == 1 else alone.require_right)(self, shapes)
                return shapes, range(rows, rows + 1)
        if any(None in x.shape[1:] for x in self.inputs) and not example:
            raise Error(f"{errors[0]} If it needs inputs of a certain size, pass one as example= to kq.load.")
        raise errors[0]

    def _steps_along_the_batch(self, shapes: Shapes) -> bool:
        """Whether a recurrence runs along the first input axis, as a sequence-first model's does."""
        with contextlib.suppress(Error):
            if any(node.op_type in axes.RECURRENCES for node in self.nodes):
                firsts = (next(c for c in self._tape(n, shapes) if c.op_type in axes.RECURRENCES) for n in (2, 3))
                return [call.reads[0].shape[0] for call in firsts] == [2, 3]
        return False

    def _follows_the_batch(self, shapes: Shapes) -> bool:
        """False where a batch of 3 ran only because the graph is fixed at 3. A Reshape gives that away."""
        return all(
            c.reads[0].size == c.outputs[0].size
            for c in self._tape(2, shapes)
            if c.op_type == "Reshape" and c.outputs[0].is_static and c.reads[0].is_static
        )

    def _keeps_rank_alone(self, shapes: Shapes) -> bool:
        """False where a bare squeeze() would take the batch axis from a single sample."""
        if not any(node.op_type == "Squeeze" and len(node.inputs) == 1 for node in self.nodes):
            return True
        try:
            one, two = self.survey(1, shapes), self.survey(2, shapes)
        except Error:
            return False
        return all(one[name].ndim == tensor.ndim for name, tensor in two.items() if name in one)

    def _try(self, rows: int, shapes: Shapes) -> None:
        """Raise unless the graph runs at this size, and a sample's output is the same at any place in any batch."""
        mixes = Error(
            "The model mixes the samples of a batch, and cannot run on one alone. Export it in evaluation mode, with "
            "a batch size of 1 or a free one."
        )
        if rows > 1 and any("DynamicQuantize" in node.op_type for node in self.nodes):
            raise mixes
        if rows > 1 and any(c.op_type in ("If", "Loop") for c in self._tape(rows, shapes)):  # one decision for all rows
            raise mixes
        tensors = self.survey(rows, shapes)
        outputs = [tensors[name] for name in self.outputs if name in tensors and tensors[name].dtype.kind == "f"]
        if not outputs:
            raise Error("The model has no floating-point output. Export it with its logits or features as the output.")
        session, feeds = trial_session(outputs[0]), trial_feeds(self.inputs, rows + 1, shapes)
        batches = [{name: x[start : start + rows] for name, x in feeds.items()} for start in range(min(rows, 2))]
        [first], *others = session.device.map(session.run, batches)
        for [second] in others:
            if not any(_shifted_copy(first, second, axis) for axis, size in enumerate(first.shape) if size == rows):
                self._mixing.add(shapes)
                if first.shape[:1] == (rows,):
                    self.notes = (
                        "A sample's output depends on the others in its batch, so kq runs each sample alone.",
                    )
                raise mixes


def _has_samples(value: ir.Value, first: ir.Value) -> bool:
    """A further input may hold one number a sample, such as its length."""
    if value.shape is None or len(value.shape) != 1:
        return value.shape is not None and len(value.shape) > 1
    is_batched = not isinstance(value.shape[0], int) or bool(first.shape and first.shape[0] == value.shape[0])
    return value is not first and is_batched


def _shifted_copy(first: np.ndarray, second: np.ndarray, axis: int) -> bool:
    first, second = np.nan_to_num(np.moveaxis(first, axis, 0)[1:]), np.nan_to_num(np.moveaxis(second, axis, 0)[:-1])
    return np.allclose(first, second, rtol=1e-5, atol=1e-5 * np.abs(first).max())


def _guess(x: Input, attempt: int) -> tuple[int, ...]:
    options = SIZES_FOR_FREE_AXES | ({"spatial": SIZES_FOR_VOLUMES} if x.axes.count("spatial") > 2 else {})
    guesses = [options[role] for role in x.axes[1:]]
    return tuple(size or sizes[attempt % len(sizes)] for size, sizes in zip(x.shape[1:], guesses, strict=True))
