"""Replays a model's graph on a builder, for concrete shapes.

Gradient rules then see plain tuples, loops unroll, and onnxruntime can plan its memory. The price is a compilation for
each shape.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from kq.errors import Error
from kq.graph.build import Builder, Tensor
from kq.graph.inference import UNKNOWN

# A lowering writes an operator as simpler ones: `lowering(op, *inputs, **attributes)` gives its output, or a tuple of
# its outputs with None for those it lacks. It raises NotImplementedError for a case that it leaves as it is.
Lowering = Callable[..., Any]
Tap = Callable[[Tensor], Tensor]
Type = tuple[tuple[int, ...], np.dtype]

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass(frozen=True)
class NodeLowering:
    """A lowering that needs the node itself. It is called as `lowering(tracer, node, inputs)`."""

    function: Lowering

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Items(list[Tensor]):
    """An ONNX sequence whose length is known."""

    def __init__(self, items: Iterable[Tensor], dtype: np.dtype) -> None:
        super().__init__(items)
        self.dtype = dtype


@dataclass
class Tracer:
    """Holds the tensor behind each name of a graph. A tap swaps a named tensor for another as soon as it exists."""

    op: Builder
    lowerings: Mapping[str, Lowering]
    taps: Mapping[str, Tap] = field(default_factory=dict)
    tensors: MutableMapping[str, Any] = field(default_factory=dict)
    memory: dict[Hashable, Any] = field(default_factory=dict)  # what lowerings keep from one node to the next

    def run(self, graph: ir.Graph, inputs: Sequence[Any], wanted: Sequence[str] | None = None) -> list[Any]:
        """Trace `graph` until its outputs, or the `wanted` tensors, exist."""
        wanted = wanted or [str(value.name) for value in graph.outputs]
        self.define_constants(graph)
        self.define(graph.inputs, inputs)
        for node in needed(graph, wanted):
            self.define(node.outputs, self.replay(node))
        return [self.lookup(name) for name in wanted]

    def define_constants(self, graph: ir.Graph) -> None:
        values = list(graph.initializers.values())
        self.define(values, [value.const_value and self.op.constant(value.const_value.numpy()) for value in values])

    def define(self, values: Iterable[ir.Value], tensors: Iterable[Any]) -> None:
        for value, tensor in zip(values, tensors, strict=False):
            if value.name and tensor is not None:
                self.tensors[value.name] = self.taps[value.name](tensor) if value.name in self.taps else tensor

    def lookup(self, name: str) -> Any:
        if name not in self.tensors:
            raise Error(f"The model is damaged: no node produces its tensor {name!r}. Export it again.")
        return self.tensors[name]

    def replay(self, node: ir.Node) -> Sequence[Any]:
        op_type = f"{node.domain}.{node.op_type}".lstrip(".")
        inputs = [self.lookup(value.name) if value and value.name else None for value in node.inputs]
        if op_type in RANDOM or (op_type == "Dropout" and len(inputs) > 2 and inputs[2] and inputs[2].value):
            raise Error(
                f"The model draws random numbers ({op_type}), so no result would repeat. Export it in evaluation mode."
            )
        attributes = {name: self._plain(attribute) for name, attribute in node.attributes.items()}
        if lowering := self.lowerings.get(op_type):
            try:
                if isinstance(lowering, NodeLowering):
                    result = lowering(self, node, inputs)
                else:
                    result = lowering(self.op, *inputs, **attributes)
                results = result if isinstance(result, tuple) else (result,)
                lacking = [x for i, x in enumerate(node.outputs) if i >= len(results) or results[i] is None]
                if not any(value.uses() or value.is_graph_output() for value in lacking):
                    return results
            except NotImplementedError:
                pass
        count = max(position for position, value in enumerate(node.outputs, 1) if value.name)
        return keep(self.op, op_type, inputs, attributes, count)

    def _plain(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.GRAPH:
            return Body(self, attribute.value)
        if attribute.type == ir.AttributeType.TENSOR:
            return np.asarray(attribute.value.numpy())
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


class Body:
    """The subgraph of an If, Loop or Scan, as a function of its inputs.

    A node whose inputs are those of the last call is not traced again, so what a loop never changes is computed once.
    """

    def __init__(self, outer: Tracer, graph: ir.Graph) -> None:
        self.graph = graph
        self.captured = {name: outer.lookup(name) for name in _free_names(graph)}
        self.tracer = Tracer(outer.op, outer.lowerings, tensors=ChainMap({}, self.captured))
        self.tracer.define_constants(graph)
        self._outputs = [str(value.name) for value in graph.outputs]
        self._reads = {node: reads(node) for node in needed(graph, self._outputs)}
        self._last: dict[ir.Node, list[Any]] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        self.tracer.define(self.graph.inputs, inputs)
        for node, names in self._reads.items():
            arguments = [self.tracer.lookup(name) for name in names]
            if self._last.get(node) != arguments:
                self._last[node] = arguments
                self.tracer.define(node.outputs, self.tracer.replay(node))
        return [self.tracer.lookup(name) for name in self._outputs]


def keep(
    op: Builder,
    op_type: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    outputs: int,
    types: Sequence[Type] = (),
) -> list[Tensor]:
    """Put a node on the tape as it is, with its subgraphs and sequences."""
    bodies = {name: body for name, body in attributes.items() if isinstance(body, Body)}
    captured = {name: opaque(op, x) for body in bodies.values() for name, x in body.captured.items()}
    names = {old: x.name for old, x in captured.items()}
    graphs = {name: _renamed(ir.to_proto(body.graph), names) for name, body in bodies.items()}
    tensors = [opaque(op, x) for x in inputs]
    return op.call(op_type, tensors, {**attributes, **graphs}, outputs, list(captured.values()), types)


def opaque(op: Builder, x: Any) -> Any:
    """A sequence as one value of unknown shape, for a node that kq cannot follow. Anything else stays as it is."""
    if not isinstance(x, Items):
        return x
    op_type, dtype = ("SequenceConstruct", None) if x else ("SequenceEmpty", ir.DataType.from_numpy(x.dtype).value)
    [sequence] = op.call(op_type, x, {"dtype": dtype}, types=[type_of(x)])
    sequence.is_constant = False
    return sequence


def type_of(x: Tensor | Items) -> Type:
    return (UNKNOWN,) if isinstance(x, Items) else x.shape, x.dtype


def needed(graph: ir.Graph, wanted: Sequence[str]) -> list[ir.Node]:
    """The nodes that the wanted tensors depend on, in order."""
    names, nodes = set(wanted), []
    for node in reversed(graph):
        if any(value.name in names for value in node.outputs):
            nodes.append(node)
            names.update(reads(node))
    return nodes[::-1]


def behind(graph: ir.Graph, wanted: Sequence[str]) -> set[str]:
    """The names of the tensors that the wanted ones depend on."""
    return {name for node in needed(graph, wanted) for name in reads(node)}


def reads(node: ir.Node) -> list[str]:
    """The names of all the tensors that a node reads, inside its subgraphs too."""
    bodies = (attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH)
    return [x.name for x in node.inputs if x and x.name] + [name for body in bodies for name in _free_names(body)]


def _free_names(graph: ir.Graph) -> list[str]:
    own = {*graph.initializers, *(value.name for value in graph.inputs)}
    own.update(value.name for node in graph for value in node.outputs)
    used = [name for node in graph for name in reads(node)] + [str(value.name) for value in graph.outputs]
    return [name for name in used if name not in own]


def _renamed(graph: onnx.GraphProto, names: Mapping[str, str]) -> onnx.GraphProto:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            _renamed(attribute.g, names)
    return graph
