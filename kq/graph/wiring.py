"""A file's graph as it was written, with nodes that can be wired anew by their tensors' names."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import NodeProto

from kq.errors import Error
from kq.runtime import Feeds, Program, run_once

SHAPE_READERS = ("Shape", "Size")


class Wiring:
    """Who makes each tensor and who reads it. `variables` are the tensors whose values depend on the input."""

    def __init__(self, program: Program) -> None:
        self.program, graph = program, program.proto.graph
        self.nodes = list(graph.node)
        self.inputs, self.outputs = [x.name for x in graph.input], [x.name for x in graph.output]
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.variables = {name: place for place, name in enumerate(self.inputs)}
        for node in self.nodes:
            if node.op_type not in SHAPE_READERS and (read := [x for x in reads(node) if x in self.variables]):
                for name in read:
                    self.readers[name].append(node)
                for name in filter(None, node.output):
                    self.variables[name] = len(self.variables)

    def region(self, name: str, borders: Container[str]) -> tuple[list[NodeProto], set[str]]:
        """The nodes that make a tensor, back to the borders and the last first, and the borders that they read."""
        nodes, read, seen, pending = {}, set(), {name}, [name]
        while pending:
            if (node := self.producers.get(pending.pop())) and node.op_type not in SHAPE_READERS:
                nodes[id(node)] = node
                read |= {x for x in reads(node) if x in borders}
                pending += (fresh := [x for x in reads(node) if x not in seen and x not in borders])
                seen.update(fresh)
        return list(nodes.values()), read

    def values(self, names: Sequence[str], feeds: Feeds, extra: Iterable[NodeProto] = ()) -> dict[str, Any]:
        """Some tensors, from one run."""
        program = assembled([*self.nodes, *extra], names, self.program)
        return dict(zip(names, run_once(program, feeds), strict=True))


def reads(node: NodeProto) -> list[str]:
    """Inside its subgraphs too. Their own tensors are among these, and are unknown outside."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for body in bodies for x in body.node for name in reads(x)]
    return [*filter(None, node.input), *inner, *(x.name for body in bodies for x in body.output)]


def rewired(node: NodeProto, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> NodeProto:
    """A copy that reads and writes other names."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [inputs.get(name, name) for name in node.input]
    copy.output[:] = [outputs.get(name, name) for name in node.output]
    for body in (attribute.g for attribute in copy.attribute if attribute.HasField("g")):
        for inner in body.node:
            inner.CopyFrom(rewired(inner, inputs, {}))
    return copy


def renamed(program: Program, names: Mapping[str, str]) -> Program:
    proto = onnx.ModelProto()
    proto.CopyFrom(program.proto)
    graph = proto.graph
    for node in graph.node:
        node.CopyFrom(rewired(node, names, names))
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    return Program(proto, {names.get(name, name): array for name, array in program.weights.items()})


def assembled(nodes: Sequence[NodeProto], outputs: Sequence[str], frame: Program, *others: Program) -> Program:
    """The nodes that the outputs need, in order, with the inputs and notes of `frame` and the constants of all."""
    import networkx as nx  # slow to import, and only a repair comes here

    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    flow, used, pending = nx.DiGraph(), set(outputs), [producers[x] for x in outputs if x in producers]
    flow.add_nodes_from(pending)
    while pending:
        place = pending.pop()
        used.update(read := reads(nodes[place]))
        for source in {producers[name] for name in read if name in producers}:
            pending += [source] * (source not in flow)
            flow.add_edge(source, place)
    if not nx.is_directed_acyclic_graph(flow):
        raise Error("The two models' tensors do not line up. Give the float model that the other was quantised from.")

    proto, old = onnx.ModelProto(ir_version=max(x.proto.ir_version for x in (frame, *others))), frame.proto.graph
    proto.producer_name, graph = frame.proto.producer_name, proto.graph
    proto.metadata_props.extend(frame.proto.metadata_props)
    proto.opset_import.extend({x.domain: x for one in (*others, frame) for x in one.proto.opset_import}.values())
    graph.name = old.name or "graph"
    graph.node.extend(nodes[place] for place in nx.lexicographical_topological_sort(flow))
    taken: set[str] = set()
    for node in graph.node:  # onnxruntime wants each name once
        while node.name and node.name in taken:
            node.name += "_"
        taken.add(node.name)
    declared = {value.name: value for value in old.output}
    graph.input.extend(old.input)
    graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    graph.value_info.extend(x for x in old.value_info if x.name in used and x.name not in outputs)
    graph.initializer.extend(x for one in (frame, *others) for x in one.proto.graph.initializer if x.name in used)
    return Program(proto, {name: x for one in (frame, *others) for name, x in one.weights.items() if name in used})
