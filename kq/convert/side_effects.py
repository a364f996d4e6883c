"""A SavedModel is a program, which TensorFlow runs while it loads and exports it. So it is read through first."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import networkx as nx
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from kq.errors import Error, listing

# TensorFlow calls an operator stateful if it does more than compute. These keep their state in the process.
HARMLESS = re.compile(
    r".*(Variable|Random|Normal|Uniform|HashTable|LookupTable|TensorArray).*|Var(Handle|IsInitialized)Op|Rng.*|Cudnn.*"
    r"|Resource(Gather|Scatter|Apply).*|StatefulPartitionedCall|If|While|Case|Assert|CheckNumerics|Multinomial"
    r"|RestoreV2|DisableCopyOnRead|InitializeTableV2"
)
# These reach files, the network or Python, and not all are marked as stateful.
REACHING_OUT = re.compile(
    r".*(PyFunc|Proto|FromTextFile|VocabRemapping).*|Debug.*|ImmutableConst|MatchingFiles|ReadFile"
)
INITIALISERS = ("saved_model_main_op", "legacy_init_op", "table_initializer")  # TensorFlow 1 runs these on loading


def refuse_side_effects(folder: Path) -> None:
    """Raise if anything that loading or calling could run touches files, the network or Python."""
    used = {operator for meta in parse_saved_model(str(folder)).meta_graphs for operator in _reachable(meta)}
    if found := sorted(filter(_reaches_out, used)):
        raise Error(
            f"{folder} uses {listing(found)}, which can act outside the model, and kq runs no code from a model's "
            "file. Save the network alone, from arrays to arrays."
        )


def _reaches_out(operator: str) -> bool:
    is_stateful = getattr(op_def_registry.get(operator), "is_stateful", False)
    return bool(REACHING_OUT.fullmatch(operator) or (is_stateful and not HARMLESS.fullmatch(operator)))


def _reachable(meta: Any) -> Iterator[str]:
    """The operators behind every entry point. That leaves out the code that saves checkpoints, unless it is called."""
    uses = nx.DiGraph()  # among ("node", name), ("function", name) and ("operator", name)
    for node in meta.graph_def.node:
        uses.add_edges_from((_node(node.name), used) for used in (*_calls(node), *map(_node, node.input)))
    for function in meta.graph_def.library.function:
        caller = ("function", function.signature.name)
        uses.add_edges_from((caller, used) for node in function.node_def for used in _calls(node))
    entries = [
        _node(meta.saver_def.restore_op_name),
        *(_node(tensor.name) for signature in meta.signature_def.values() for tensor in signature.outputs.values()),
        *(_node(name) for key in INITIALISERS for name in meta.collection_def[key].node_list.value),
        *(("function", name) for name in meta.object_graph_def.concrete_functions),
    ]
    uses.add_edges_from(("start", entry) for entry in entries)
    return (name for kind, name in nx.descendants(uses, "start") if kind == "operator")


def _node(tensor: str) -> tuple[str, str]:
    return "node", tensor.lstrip("^").partition(":")[0]


def _calls(node: Any) -> list[tuple[str, str]]:
    functions = (function.name for value in node.attr.values() for function in (value.func, *value.list.func))
    return [("operator", node.op), *(("function", name) for name in (node.op, *functions) if name)]
