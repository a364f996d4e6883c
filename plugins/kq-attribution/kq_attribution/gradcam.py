"""Grad-CAM (Selvaraju et al., 2017) and Grad-CAM++ (Chattopadhay et al., 2018)."""

from typing import Any

import numpy as np

import kq
from kq import fitting
from kq_attribution import maps, targets

NO_GRADIENT = (
    "no position has a gradient, as at a transformer's last block, where only the class token is read; "
    "choose an earlier layer"
)


@kq.metric(
    quantities=maps.QUANTITIES,
    arrays={"map": kq.Array("the evidence for the class at each of the layer's positions", map=True)},
    needs=["classifier", "spatial layers", "gradients"],
    citation="Selvaraju et al. (2017), Grad-CAM; Chattopadhay et al. (2018), Grad-CAM++",
    version=2,
)
def gradcam(
    model: kq.Model, batch: kq.Batch, layers: list[str], *, target: targets.Target = "predicted", plus: bool = False
) -> dict[str, dict[str, Any]]:
    """Where each layer finds the evidence for a class."""
    found = model.backward(batch.inputs, targets.cotangent(model, batch, target), wrt=layers)
    results = {}
    for name in layers:
        real = model.real_positions(batch.inputs, name)
        real = np.broadcast_to(True if real is None else real, found.values[name].shape)
        a, g, real = (on_grid(model, batch, name, x) for x in (found.values[name], found.gradients[name], real))
        shape, (a, g, real) = a.shape[2:], (x.reshape(*x.shape[:2], -1) for x in (a, g, real[:, :1]))
        a, g = (a, g) if real.all() else (a * real, g * real)
        weights = plus_weights(a, g) if plus else g.sum(axis=2) / real.sum(axis=2, dtype=np.float32)
        # A text model that reads only its first token has a gradient there alone.
        reached = np.asarray(g[:, :, int(model.signature.inputs[0].is_token_ids) :].any(axis=(1, 2)))
        evidence = np.where(real & reached[:, None, None], np.maximum(weights[:, None] @ a, 0), np.nan)
        why = np.where(reached, "no position speaks for the class", NO_GRADIENT)
        results[name] = maps.described(evidence.reshape(len(batch), *shape), batch.masks, why)
    return results


gradcam.check(targets.check_target)


@gradcam.summary
def excess(values: dict[str, dict[str, np.ndarray]]) -> dict[str, dict[str, Any]]:
    return {layer: maps.excess(own) for layer, own in values.items()}


def plus_weights(a: np.ndarray, g: np.ndarray) -> np.ndarray:
    """The published closed form, alpha = g^2 / (2 g^2 + g^3 sum a), over the positions whose gradient is positive."""
    g = np.maximum(g, 0)
    divisor = 2 + g * a.sum(axis=2, keepdims=True)
    return (g / np.where(divisor, divisor, np.inf)).sum(axis=2)


def on_grid(model: kq.Model, batch: kq.Batch, layer: str, x: np.ndarray) -> np.ndarray:
    """Channels first, and a vision transformer's patches laid out as in the image."""
    x, image = model.layer(layer).channels_first(x), model.signature.inputs[0]
    size = [side for side, role in zip(batch.main.shape, image.axes, strict=True) if role == "spatial"]
    lined_up = fitting.over_input(x, size) if image.is_image else None
    return x if lined_up is None else lined_up
