"""The numbers that a map of importance puts in the table."""

from typing import Any

import numpy as np

import kq
from kq import fitting

WINDOWS = 50  # a second, of sound
QUANTITIES = {
    "spread": kq.Quantity("share of the positions that the map covers, by its entropy", bounds=(0, 1)),
    "foreground": kq.Quantity("share of the map that lies on the object", "", "higher", (0, 1)),
    "excess_foreground": kq.Quantity("that share less what the other samples' masks get", "", "higher", (-1, 1)),
}


def described(
    maps: np.ndarray, masks: np.ndarray | None, why_empty: Any, place: kq.Positions | None = None
) -> dict[str, Any]:
    """`maps` are not negative, and NaN at padding. They lie on the grid of `place`, or else over the whole input."""
    flat = maps.reshape(len(maps), -1)
    mass = np.fmax(flat, 0)
    shares = ratio(mass, mass.sum(axis=1, keepdims=True))
    entropy = -(shares * np.log(np.maximum(shares, 1e-37))).sum(axis=1, dtype=float)
    spread = ratio(np.exp(entropy), np.isfinite(flat).sum(axis=1))
    reason = np.where(np.isnan(spread), why_empty, "")
    results = {"map": maps, "spread": kq.PerSample(spread, reason=reason)}
    if place:
        results["extent"] = np.tile(place.extent, (len(maps), 1, 1))
    if masks is None or masks.ndim != maps.ndim:
        return results
    regions = np.array([masks == 1, masks >= 0], np.float32)
    regions = place.pool(regions) if place else fitting.pooled(regions, maps.shape[1:])
    inside, decided = regions.reshape(2, *flat.shape)
    reason = np.where(np.isnan(spread), why_empty, "the map lies outside the mask's decided part")
    own = kq.PerSample(on_object(mass, inside, decided), reason=reason)
    return results | {"foreground": own, "_inside": inside, "_decided": decided}


def of_input(model: kq.Model, batch: kq.Batch, values: np.ndarray) -> np.ndarray:
    """A map from values shaped like the input: their size at the channel where it is largest."""
    if doubt := model.signature.inputs[0].doubt:
        raise kq.Error(doubt)
    size = np.abs(values)
    if (real := model.real_positions(batch.inputs, model.entry)) is not None:
        size = np.where(real, size, np.nan)
    if size.ndim > 2:  # a table's columns are its positions
        size = model.layer(model.entry).channels_first(size).max(axis=1)
    if (own := batch.units(WINDOWS)) is not None:  # a category's columns, or a window's steps, count as its channels
        order = np.argsort(own, kind="stable")
        size = np.fmax.reduceat(size[:, order], np.unique(own[order], return_index=True)[1], axis=1)
    return size


def masks_by_unit(model: kq.Model, batch: kq.Batch) -> np.ndarray | None:
    """With one entry for all the columns of a category, or all the steps of a window."""
    if batch.masks is None or (own := batch.units(WINDOWS)) is None:
        return batch.masks
    return kq.Units.of(batch.main.shape[1:], model.layer(model.entry).axes[1:], 1, own).foreground(batch.masks)


def unplaced(maps: np.ndarray, masks: np.ndarray | None) -> dict[str, Any]:
    """For maps whose positions lie nowhere in the input, as after a Fourier transform. They are kept, but not drawn."""
    undefined = kq.PerSample(np.full(len(maps), np.nan), reason="the layer's positions form no map of the input")
    results = {"map": maps, "extent": np.full((len(maps), maps.ndim - 1, 2), np.nan), "spread": undefined}
    return results if masks is None else results | {"foreground": undefined}


def excess(values: dict[str, np.ndarray]) -> dict[str, Any]:
    """Objects tend to sit in the middle, and so do maps. The other samples' masks show what that alone earns."""
    if "_inside" not in values:
        return {}
    inside, decided = np.nansum(values["_inside"], axis=0), np.nansum(values["_decided"], axis=0)
    each = zip(values["map"], values["_inside"], values["_decided"], strict=True)
    chance = [on_object(np.nan_to_num(mass.ravel()), inside - own, decided - seen) for mass, own, seen in each]
    reason = "the map is empty, or there is no other mask"
    return {"excess_foreground": kq.PerSample(values["foreground"] - np.array(chance), reason=reason)}


def on_object(mass: np.ndarray, inside: np.ndarray, decided: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(mass * inside, axis=-1), np.nansum(mass * decided, axis=-1))


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)
