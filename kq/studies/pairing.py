"""Which layer of one model answers to which layer of another."""

import math
from collections.abc import Iterable

import numpy as np

from kq.errors import Error, listing
from kq.graph.layers import Layer
from kq.model import Model
from kq.plugin.context import Context
from kq.studies.counterparts import Counterparts, Probes

Layers = str | Iterable[str] | None
Pairs = dict[str, str]  # a model's layers in depth order, each with its partner in the reference


def listed(model: Model, reference: Model, layers: Layers, chosen: list[str], *, all_pairs: bool) -> Pairs:
    """The model's `layers` with the reference's `chosen`, in the order in which they are given.

    Where the metrics take `all_pairs` of layers, the lists may differ in length, and a layer's partner is then the
    nearest in depth.
    """
    own = as_listed(model, layers)
    if len(own) == len(chosen):
        return {layer: chosen[own.index(layer)] for layer in model.select(own)}
    if not all_pairs:
        raise Error(f"Its layers {listing(own)} cannot be paired with {listing(chosen)}. Give as many of each.")
    depths = np.array([reference.layer(layer).depth for layer in chosen])
    return {x: chosen[np.abs(depths - model.layer(x).depth).argmin()] for x in model.select(own)}


def matched(name: str, model: Model, reference: Model, chosen: list[str], probes: Probes, context: Context) -> Pairs:
    """By their values where one model is a conversion of the other. Else by name, and failing that by depth."""
    if outline(model) == outline(reference):
        return {layer: layer for layer in model.select(chosen)}
    counterparts = Counterparts(model, reference, chosen, probes)
    pairs = _by_counterpart(model, reference, {layer: counterparts.of(layer) for layer in chosen})
    if renamed := {own: theirs for own, theirs in pairs.items() if own != theirs}:
        context.note(f"Layers of {name} were matched with the reference's by their values: {_in_words(renamed)}.")
    rest = [layer for layer in chosen if layer not in pairs.values()]
    # A conversion's hidden layers pair by value or not at all. But its output pairs, however damaged it is.
    answers = {reference.layer(x).tensor for x in (reference.logits, reference.output)}
    wanted = [x for x in rest if not counterparts.is_conversion or reference.layer(x).tensor in answers]
    hidden = [] if counterparts.is_conversion else [x.name for x in model.layers if x.depth > 0]
    among = [*hidden, model.logits, model.output]
    if found := _by_depth(model, reference, wanted, among, {model.layer(layer).tensor for layer in pairs}):
        context.note(f"Layers of {name} were matched with the reference's by depth: {_in_words(found)}.")
    pairs |= found
    if lacking := [layer for layer in rest if layer not in found.values()]:
        problem = f"{name} has no counterpart of {listing(lacking)}."
        if not pairs:
            raise Error(f"{problem} `kq layers A B` lists the layers that pair, and layers= can name each model's own.")
        context.note(
            problem + " A conversion often fuses layers, and the rest are compared." * counterparts.is_conversion
        )
    return {layer: pairs[layer] for layer in model.select(pairs)}


def partners(model: Model, reference: Model, probes: Probes) -> dict[str, str]:
    """For each listed layer of the reference that has one, its partner. Only the defaults are paired by depth."""
    names = [x.name for x in reference.layers]
    counterparts = Counterparts(model, reference, names, probes)
    defaults = matched(model.name, model, reference, reference.select(), probes, Context())
    found = {name: options[0] for name in names if (options := counterparts.of(name))}
    return found | {theirs: own for own, theirs in defaults.items()}


def as_listed(model: Model, layers: Layers) -> list[str]:
    patterns = [layers] if layers is None or isinstance(layers, str) else list(layers)
    return list(dict.fromkeys(name for pattern in patterns for name in model.select(pattern))) or model.select([])


def outline(model: Model) -> tuple[object, ...]:
    """What two checkpoints of one export have in common."""
    return model.layers, [(node.op_type, node.outputs[0].name) for node in model.compiler.network.nodes]


def _in_words(pairs: Pairs) -> str:
    return ", ".join(f"{own} with {theirs}" for own, theirs in pairs.items())


def _by_counterpart(model: Model, reference: Model, options: dict[str, list[str]]) -> Pairs:
    """Layers of the same name pair first. A tensor pairs with only one tensor, though each may have several names."""
    pairs: Pairs = {}
    served: dict[str, str] = {}
    for layer in sorted(options, key=lambda layer: layer not in options[layer][:1]):
        theirs = reference.layer(layer).tensor
        free = (x for x in options[layer] if x not in pairs and served.get(model.layer(x).tensor, theirs) == theirs)
        if own := next(free, None):
            pairs[own], served[model.layer(own).tensor] = layer, theirs
    return pairs


def _by_depth(model: Model, reference: Model, wanted: list[str], among: list[str], taken: set[str]) -> Pairs:
    """For each `wanted` layer of the reference, one from `among` the model's whose tensor is not `taken`."""
    own_ends, their_ends = ({m.layer(name).tensor: name for name in m.select()} for m in (model, reference))
    names = {x.tensor: own_ends.get(x.tensor, x.name) for x in map(model.layer, among)}
    candidates = [model.layer(name) for tensor, name in names.items() if tensor not in taken]
    if not (wanted and candidates):
        return {}
    from scipy.optimize import linear_sum_assignment

    own_steps, their_steps = _steps(model), _steps(reference)

    def cost(theirs: Layer, own: Layer) -> float:
        """The terms stand in the order of their weight."""
        is_twin = math.isclose(own.depth, theirs.depth) and _channels(own) == _channels(theirs)
        misses_the_end = theirs.tensor in their_ends and own.tensor not in own_ends and not is_twin
        return (
            10 * ((own.name == model.logits) != (theirs.name == reference.logits))
            + 2 * (own.has_positions != theirs.has_positions)
            + (own.depth - theirs.depth) ** 2
            + 0.01 * misses_the_end  # where the reference's layer ends a block, its partner should end one too
            + 1e-4 * (not is_twin)
            + 1e-5 * (own_steps.get(own.tensor, 1) - their_steps.get(theirs.tensor, 1)) ** 2
        )

    costs = np.array([[cost(theirs, own) for own in candidates] for theirs in map(reference.layer, wanted)])
    return {candidates[column].name: wanted[row] for row, column in zip(*linear_sum_assignment(costs), strict=True)}


def _steps(model: Model) -> dict[str, float]:
    """A convolution, its normalisation and its activation share a depth. This is how far along such a run each is."""
    runs: dict[tuple[float, int], list[str]] = {}
    for layer in {x.tensor: x for x in model.layers}.values():
        runs.setdefault((layer.depth, _channels(layer)), []).append(layer.tensor)
    return {tensor: at / len(run) for run in runs.values() for at, tensor in enumerate(run, start=1)}


def _channels(layer: Layer) -> int:
    """Their number is known even where a model leaves its input's size free."""
    return math.prod(size or 1 for size, role in zip(layer.shape, layer.axes, strict=True) if role == "channel")
