"""Prediction difference analysis (Zintgraf et al., 2017)."""

import math
from typing import Any

import numpy as np
import scipy

import kq
from kq import fitting
from kq_attribution import maps, targets
from kq_attribution.parts import as_entry, parts_of
from kq_attribution.surroundings import Surroundings, some_patches

MARGIN = 2  # positions of its surroundings on each side of a unit
LARGEST_PATCH = 5000  # positions. The Gaussian's fit grows with their cube
LEAST_PATCHES, PATCHES_A_POSITION = 2048, 4
CHUNK_VALUES = 2**22
UNIT = "bits of odds, or else the answer's units"


@kq.metric(
    quantities={"largest": kq.Quantity("the largest fall that replacing one unit brings", UNIT)} | maps.QUANTITIES,
    arrays={
        "map": kq.Array("how far the answer falls when a unit is replaced, given its surroundings", map=True),
        "explained": targets.EXPLAINED,
    },
    needs=["explanation"],
    citation="Zintgraf, Cohen, Adel and Welling (2017), Visualizing deep neural network decisions",
)
def prediction_difference(
    model: kq.Model,
    batch: kq.Batch,
    fitted: Surroundings,
    *,
    target: targets.Target = "predicted",
    grid: kq.Count = 8,
    draws: kq.Count = 4,
) -> dict[str, Any]:
    """Which parts of the input tell the model something that their surroundings do not."""
    samples = batch.data.batches(1, seed=batch.seed, indices=batch.indices)
    found = model.device.map(lambda sample: explain(model, sample, fitted, target, grid, draws), samples)
    falls, captions = zip(*found, strict=True)
    signed = np.array(falls)
    results = maps.described(np.maximum(signed, 0), maps.masks_by_unit(model, batch), "no unit speaks for the answer")
    largest = np.fmax.reduce(signed.reshape(len(signed), -1), axis=1)
    return results | {"map": signed, "largest": largest, "explained": np.array(captions)}


@prediction_difference.check
def can_be_fitted(model: kq.Model, data: kq.Samples, *, target: targets.Target, grid: int) -> None:
    targets.check_target(model, data, target=target)
    side = patch_side(model, data, grid)
    if math.prod(side) > LARGEST_PATCH:
        raise kq.Error(
            f"A unit and its surroundings have {math.prod(side):,} positions, and prediction_difference takes "
            f"{LARGEST_PATCH:,}. Choose a finer grid, or give fewer columns."
        )
    if len(data) < 4 and side == parts_of(model, data.batch([0]), grid).real.shape[1:]:
        raise kq.Error(f"prediction_difference learns from how the samples vary, so give 4 or more, not {len(data)}.")


@prediction_difference.fit
def usual(model: kq.Model, data: kq.Samples, seed: int, *, grid: int) -> Surroundings:
    side = patch_side(model, data, grid)
    wanted = max(LEAST_PATCHES, PATCHES_A_POSITION * math.prod(side))
    chosen, patches = fitting.shuffled(data.ids, seed)[:wanted], []
    for i in chosen:
        [x], _, [real] = parts_of(model, sample := data.batch([i], seed=seed), grid)
        patches.append(some_patches(x, bounds_of(real), side, -(-wanted // len(chosen)), sample.rng(0, "patches")))
    return Surroundings.of(np.concatenate(patches))


@prediction_difference.summary
def excess(values: dict[str, np.ndarray]) -> dict[str, Any]:
    return maps.excess(values | {"map": np.maximum(values["map"], 0)})


def bounds_of(real: np.ndarray) -> np.ndarray:
    """Where one sample's padding ends and begins again: (2, axes)."""
    [box] = scipy.ndimage.find_objects(real.astype(np.int8))
    return np.array([(side.start, side.stop) for side in box]).T


def patch_side(model: kq.Model, data: kq.Samples, grid: int) -> tuple[int, ...]:
    """A table's whole row, or else the largest unit with its margin, as far as the smallest sample has room."""
    sizes = np.array([parts_of(model, data.batch(group[:1]), grid).real.shape[1:] for group in data.groups(len(data))])
    if not model.layer(model.entry).has_positions:
        return tuple(sizes[0].tolist())
    cell = 1 if model.signature.inputs[0].is_token_ids else -(-sizes.max(axis=0) // grid)
    if (cell > sizes.min(axis=0)).any():
        raise kq.Error("A unit of the largest sample is larger than the smallest sample. Choose a finer grid.")
    return tuple(np.minimum(cell + 2 * MARGIN, sizes.min(axis=0)).tolist())


def explain(
    model: kq.Model, sample: kq.Batch, usual: Surroundings, target: targets.Target, grid: int, draws: int
) -> tuple[np.ndarray, str]:
    ([x], units, [real]), aim, rng = parts_of(model, sample, grid), model.aim(sample, target), sample.rng(0)
    places = scipy.ndimage.value_indices(np.where(real, units.index, units.count), ignore_value=units.count)
    bounds, read = bounds_of(real), aim.task.log_odds if aim.task.has_odds else aim.task.explained

    def replaced(numbers: np.ndarray) -> np.ndarray:
        """The draws come in opposite pairs, which makes a linear model's mean exact."""
        changed = np.tile(x, (len(numbers), draws, *[1] * x.ndim))
        for copies, number in zip(changed, numbers, strict=True):
            patch, inside = usual.around(np.array(places[number]), bounds)
            noise = rng.standard_normal((-(-draws // 2), len(x), len(inside)))
            noise = np.concatenate([noise, -noise])[:draws]
            copies[:, :, *places[number]] = usual.draws(x[patch].reshape(len(x), -1), inside, noise)
        answers = aim.answer_from(model.entry, as_entry(model, changed.reshape(-1, *x.shape)))
        return read(answers, aim.weights).reshape(-1, draws)

    numbers, step = np.array(list(places)), max(1, CHUNK_VALUES // max(x.size, aim.weights.size) // draws)
    found = np.concatenate([replaced(part) for part in np.split(numbers, range(step, len(numbers), step))], dtype=float)
    own, falls = read(aim.answer, aim.weights), np.full(units.count, np.nan)
    if aim.task.has_odds:  # of the mean probability
        yes, no = (scipy.special.logsumexp(scipy.special.log_expit(z), axis=1) for z in (found, -found))
        falls[numbers] = (own - yes + no) / math.log(2)
    else:
        falls[numbers] = own - found.mean(axis=1)
    return falls.reshape(units.shape), aim.captions[0]
