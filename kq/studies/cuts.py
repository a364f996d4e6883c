"""Finds the places where the reference can take over from another model."""

import contextlib
import math
from dataclasses import replace

from kq.errors import Error
from kq.graph.layers import Layer
from kq.model import Model
from kq.plugin.cut import Cut
from kq.studies.counterparts import Counterparts, Probes
from kq.studies.pairing import Pairs, outline

SAME_DEPTH = 0.03


def cuts_between(model: Model, reference: Model, chosen: list[str] | None, given: Pairs, probes: Probes) -> list[Cut]:
    """At the reference's `chosen` layers, by default at each of its blocks. `given` are the user's own pairs."""
    index = reference.compiler.index
    layers = reference.select(chosen or list(given.values()) or index.blocks)
    bypasses = dict(zip(layers, index.bypasses(map(reference.layer, layers), reference.task.layers), strict=True))
    wanted = list(dict.fromkeys([*layers, *(name for names in bypasses.values() for name in names)]))
    own = _counterparts(model, reference, wanted, probes) | {theirs: mine for mine, theirs in given.items()}
    cuts = (
        Cut(
            own[layer],
            layer,
            tuple((own[name], name) for name in bypasses[layer] if name in own),
            tuple(name for name in bypasses[layer] if name not in own),
        )
        for layer in layers
        if layer in own
    )
    distinct = list({cut.layer: cut for cut in cuts}.values())
    if reference.compiler.rounds:  # in pieces, its integer kernels would be fused in another way
        return distinct
    handed = [{reference.layer(name).tensor for _, name in cut.pairs} for cut in distinct]
    complete = index.complete(handed, reference.task.layers)
    return [replace(cut, is_complete=x) for cut, x in zip(distinct, complete, strict=True)]


def _counterparts(model: Model, reference: Model, wanted: list[str], probes: Probes) -> dict[str, str]:
    """By the reference's names. Values cannot pair what lies behind a gross fault, so names and depths fill in."""
    if outline(model) == outline(reference):
        return {name: name for name in wanted}
    counterparts = Counterparts(model, reference, wanted, probes)
    alike = {name: options for name in wanted if (options := counterparts.of(name))}
    namesakes = {name: own for name in wanted if (own := _namesake(model, reference.layer(name)))}
    borne_out = [own in alike[name] for name, own in namesakes.items() if name in alike]
    by_value = {name: options[0] for name, options in alike.items()}
    found = by_value | namesakes if 2 * sum(borne_out) >= len(borne_out) else by_value
    free = [x for x in map(model.layer, model.compiler.index.blocks) if x.name not in found.values()]
    for layer in (reference.layer(name) for name in wanted if name not in found):
        fitting = [x for x in free if _size(x) == _size(layer) and abs(x.depth - layer.depth) < SAME_DEPTH]
        if fitting and layer.name in reference.compiler.index.blocks:
            free.remove(nearest := min(fitting, key=lambda x: abs(x.depth - layer.depth)))
            found[layer.name] = nearest.name
    return found


def _namesake(model: Model, layer: Layer) -> str:
    """A quantiser keeps the tensors' names, and another exporter the modules'."""
    named: list[Layer] = []
    for name in (layer.name, layer.tensor):
        with contextlib.suppress(Error):
            named += map(model.layer, model.select(name)[:1])
    same = [x for x in named if x.name in (layer.name, layer.tensor)]
    return next((x.name for x in same if x.tensor == layer.tensor), same[0].name if same else "")


def _size(layer: Layer) -> int:
    return math.prod(filter(None, layer.shape))
