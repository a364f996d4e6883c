"""What every export goes through: trace, take the markers out, repair, and check against the framework."""

import builtins
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from kq.convert.example import Example, Feeds
from kq.convert.files import annotated_parts
from kq.convert.marks import unmark
from kq.errors import Error, listing
from kq.graph.load import normalise
from kq.graph.weights import TRAINABLE_KEY
from kq.runtime import run_once
from kq.signature import CARD_KEY, DECODER_IDS, Card

TOLERANCE = 1e-3  # as a share of an output's largest value
HALF_TOLERANCE = 5e-2  # where the framework computes in 16 bits; the export computes in 32
HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

Axes = dict[str, dict[int, str]]  # input -> axis -> the name of its free size


@dataclass(frozen=True)
class Trace:
    """An exporter's graph, markers still in. Its inputs and outputs are in the order of the feeds and of `run`."""

    model: ir.Model
    labels: list[str]
    trainable: Collection[str] | None  # None where the framework does not tell


class Source(Protocol):
    """A model in its own framework."""

    example: Example
    card: Card

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """The framework's own answer, with no markers."""

    def trace(self, feeds: Feeds, axes: Axes) -> Trace: ...


@dataclass(frozen=True)
class Case:
    feeds: Feeds
    outputs: dict[str, np.ndarray]


def convert(source: Source) -> ir.Model:
    """The checked export of a model. The number of tokens is left free if both model and exporter allow it."""
    example = source.example
    cases = [three := run_case(source, example.batch(3)), _single(source, three) or run_case(source, example.batch(4))]
    cases += [run_case(source, feeds) for feeds in example.resized]
    if DECODER_IDS in example.arrays and not example.resized:
        with suppress(Error):  # a model may take texts of one length only
            cases.append(run_case(source, example.longer_text()))
    if example.token_inputs:
        with suppress(Error):  # the export below keeps the example's length, and raises if the fault lies elsewhere
            return _export(source, [*cases, run_case(source, example.batch(2, shorter=True))])
    return _export(source, cases)


def bind_weights(model: ir.Model, weights: Mapping[ir.Value, tuple[str, np.ndarray]]) -> None:
    """Turn inputs into initializers, each with its name and a copy of its value."""
    for value, (name, array) in weights.items():
        model.graph.inputs.remove(value)
        value.name, value.const_value = name, ir.tensor(np.array(array), name=name)
        model.graph.register_initializer(value)


@contextmanager
def free_len(tensor: type[Any]) -> Iterator[None]:
    """Let `len(x)` mean `x.shape[0]` for traced tensors. Python's own must give a number, which fixes the batch."""
    own = builtins.len
    builtins.len = lambda x: x.shape[0] if isinstance(x, tensor) and x.ndim else own(x)
    try:
        yield
    finally:
        builtins.len = own


def run_case(source: Source, feeds: Feeds) -> Case:
    try:
        return Case(feeds, source.run(feeds))
    except Error:
        raise
    except Exception as fault:
        shapes = ", ".join(f"{array.dtype}{list(array.shape)}" for array in feeds.values())
        raise Error(
            f"The model does not run in {source.card.framework} on {shapes}: {gist(fault)} Pass an example that it "
            "accepts, with the batch axis first, and make sure that it takes batches of any size."
        ) from fault


def _single(source: Source, other: Case) -> Case | None:
    """A batch of 1, unless the model squeezes its batch axis away there. The export keeps that axis."""
    with suppress(Error):
        case = run_case(source, source.example.batch(1))
        if [x.ndim for x in case.outputs.values()] == [x.ndim for x in other.outputs.values()]:
            return case
    return None


def _export(source: Source, cases: list[Case]) -> ir.Model:
    feeds = source.example.batch(2)  # a tracer takes a size of 1 for a constant
    axes = {name: _free_axes([case.feeds[name] for case in cases], cases) for name in feeds}
    try:
        trace = source.trace(feeds, axes)
        is_half = any(value.dtype in HALF for node in trace.model.graph for value in node.outputs)
        model = _finish(trace, feeds, axes, cases, source.card)
        answers = [run_once(model, case.feeds) for case in cases]
    except Exception as fault:
        raise Error(
            f"{source.card.name} could not be exported from {source.card.framework}: {gist(fault)} Rewrite that step "
            "with standard layers, free of branches on the data and of fixed batch sizes, or pass an ONNX file."
        ) from fault
    for case, answer in zip(cases, answers, strict=True):
        for (name, expected), actual in zip(case.outputs.items(), answer, strict=True):
            if gap := difference(expected, actual, HALF_TOLERANCE if is_half else TOLERANCE):
                raise Error(
                    f"The export of {source.card.name} disagrees with {source.card.framework}: at a batch of "
                    f"{len(next(iter(case.feeds.values())))}, {name!r} {gap}. Look for a layer that stays "
                    "random or keeps state outside training, or for Python code that depends on the data."
                )
    return model


def _finish(trace: Trace, feeds: Feeds, axes: Axes, cases: list[Case], card: Card) -> ir.Model:
    model, graph = trace.model, trace.model.graph
    ir.passes.Sequential(passes.InlinePass(), passes.RemoveUnusedNodesPass(), passes.TopologicalSortPass())(model)
    layers = unmark(model, trace.labels)
    passes.OutputFixPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    for value, (name, array) in zip(graph.inputs, feeds.items(), strict=True):
        value.name, value.shape = name, ir.Shape([axes[name].get(axis, size) for axis, size in enumerate(array.shape)])
    for value, name in zip(graph.outputs, cases[0].outputs, strict=True):
        value.name = name
    passes.NameFixPass()(model)
    names = {layer: str(value.name) for layer, value in layers.items()}
    model = normalise(model)
    for value, name in zip(model.graph.outputs, cases[0].outputs, strict=True):
        value.shape = _output_shape(name, cases)
    for part in annotated_parts(model):  # exporters leave stack traces there, with the paths of the user's files
        part.metadata_props.clear()
        part.doc_string = None
    if lost := set(names.values()) - ir.convenience.create_value_mapping(model.graph).keys():
        raise RuntimeError(f"the layers' tensors {listing(lost)} were lost.")
    model.metadata_props[CARD_KEY] = replace(card, layers=names).to_json()
    if trace.trainable is not None:
        used = [name for name in trace.trainable if name in model.graph.initializers]
        model.metadata_props[TRAINABLE_KEY] = json.dumps(used)
    return model


def _output_shape(name: str, cases: list[Case]) -> ir.Shape:
    """The shape that the framework was seen to give, as the exporters' own claims are often wrong."""
    arrays = [case.outputs[name] for case in cases]
    free = _free_axes(arrays, cases)
    return ir.Shape([free.get(axis) if len(set(sizes)) > 1 else sizes[0] for axis, sizes in enumerate(_sizes(arrays))])


def _free_axes(arrays: list[np.ndarray], cases: list[Case]) -> dict[int, str]:
    """The axes of an input or output whose sizes go from case to case as those of the main input do."""
    varying = [sizes for sizes in _sizes([next(iter(case.feeds.values())) for case in cases]) if len(set(sizes)) > 1]
    names = dict(zip(varying, ("batch", "height", "width") if len(varying) > 2 else ("batch", "tokens"), strict=False))
    if DECODER_IDS in cases[0].feeds and len(set(text := _sizes([x.feeds[DECODER_IDS] for x in cases])[1])) > 1:
        names.setdefault(text, "written")
    return {axis: names[sizes] for axis, sizes in enumerate(_sizes(arrays)) if sizes in names}


def _sizes(arrays: list[np.ndarray]) -> list[tuple[int, ...]]:
    return list(zip(*(array.shape for array in arrays), strict=False))


def difference(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> str:
    if expected.shape != actual.shape:
        return f"has the shape {actual.shape} in place of {expected.shape}"
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if np.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-8, equal_nan=True):
        return ""
    return f"is off by {np.abs(actual - expected).max():.2g}, in values of up to {scale:.2g}"


def gist(fault: BaseException) -> str:
    """The first line of the fault at the root of a framework's pages of traceback."""
    while fault.__cause__ is not None and not isinstance(fault, Error):
        fault = fault.__cause__
    lines = [line.strip() for line in str(fault).splitlines() if line.strip()]
    return f"{lines[0][:300].rstrip('.:') if lines else type(fault).__name__}."
