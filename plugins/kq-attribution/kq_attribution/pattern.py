"""PatternNet (Kindermans et al., 2018)."""

from typing import Any

import numpy as np

import kq
from kq_attribution import maps, targets

ROUNDING = 1e-10  # of the largest unit's variance. A unit with less is constant, and carries no signal
LARGEST, MOST_HALVINGS = 1e25, 8


@kq.metric(
    quantities=maps.QUANTITIES,
    arrays={
        "map": kq.Array("the size of the signal behind the answer, at the channel where it is largest", map=True),
        "explained": targets.EXPLAINED,
    },
    needs=["explanation", "gradients"],
    citation="Kindermans et al. (2018), Learning how to explain neural networks: PatternNet and PatternAttribution",
)
def pattern(
    model: kq.Model, batch: kq.Batch, fitted: dict[str, np.ndarray], *, target: targets.Target = "predicted"
) -> dict[str, Any]:
    """Where the signal lies that the answer reads, without the noise that the weights only cancel."""
    aim = model.aim(batch, target)
    size = maps.of_input(model, batch, aim.backward(weights=fitted).gradients[model.entry])
    return {"explained": aim.captions} | maps.described(
        size, maps.masks_by_unit(model, batch), "no signal reaches the input"
    )


@pattern.check
def has_enough(model: kq.Model, data: kq.Samples, *, target: targets.Target) -> None:
    targets.check_target(model, data, target=target)
    if len(data) < 3:
        raise kq.Error(f"pattern learns from how the samples vary, so give 3 or more, not {len(data)}.")


@pattern.fit
def patterns(model: kq.Model, data: kq.Samples, context: kq.Context) -> dict[str, np.ndarray]:
    """A unit's gain counts as part of its weights, so it makes no difference whether an export folded it in."""
    found = {}
    for name, units in model.linear_units(data).items():
        variance = units.variance * units.gain**2
        found[name] = units.covariance / np.where(variance > ROUNDING * variance.max(), variance, np.inf)
    if not found:
        raise kq.Error("pattern needs convolutions or matrix products with float weights. Use saliency instead.")
    # A whole batch, as its graph is the one that the maps then use.
    aim = model.aim(data.batch(data.groups(model.batch_size(data.batch([0]).inputs), np.argsort(data.ids))[0]))
    for _ in range(MOST_HALVINGS):  # units that are alike each claim the whole signal, which so grows with depth
        if (np.abs(aim.backward(weights=found).gradients[model.entry]) < LARGEST).all():
            break
        context.note("pattern scaled all patterns down by one factor, as the signal would overflow in this network.")
        found = {name: x / 2 for name, x in found.items()}
    return found


pattern.summary(maps.excess)
