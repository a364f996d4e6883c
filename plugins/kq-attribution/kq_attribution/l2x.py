"""Learning to explain (Chen et al., 2018): a small network learns which units of each sample to keep."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

import kq
from kq import fitting
from kq_attribution.parts import Parts, as_entry, channels_first, parts_of, usual_values
from kq_attribution.selector import Selector, relaxed

MOST_SAMPLES, MOST_VALUES = 4096, 2**25  # that the selector learns from
STEP_VALUES, LEAST_ROWS, MOST_ROWS = 2**16, 2, 128  # that one step runs
RATE = 0.05
RUN = 20  # steps on samples of one length. Each length has its own graphs, and only a few stay compiled


class Learned(NamedTuple):
    selector: Selector
    weights: np.ndarray
    absent: np.ndarray  # what stands for a unit that is not kept
    deviation: np.ndarray


class Choice:
    """Some samples, of which only some units stay."""

    def __init__(self, model: kq.Model, parts: Parts, absent: np.ndarray, deviation: np.ndarray) -> None:
        self.model, self.absent, self.units, index = model, absent, parts.units, parts.units.index.ravel()
        self.members = scipy.sparse.csr_array((np.ones(len(index), np.float32), (index, np.arange(len(index)))))
        self.own = np.nan_to_num(parts.values - absent)
        sizes = self.totals(parts.real[:, None])
        moments = np.concatenate([self.totals((self.own / deviation) ** power) for power in (1, 2)], axis=1)
        self.real, self.features = sizes[:, 0] > 0, (moments / np.maximum(sizes, 1)).mT
        self.padding = ~parts.real[:, None]

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From (samples, channels, *positions) to (samples, channels, units)."""
        return (self.members @ values.reshape(-1, self.members.shape[1]).T).T.reshape(*values.shape[:2], -1)

    def start(self, mask: np.ndarray, rows: Any = slice(None)) -> dict[str, np.ndarray]:
        kept = np.maximum(mask[:, None, self.units.index], self.padding[rows])
        return {self.model.entry: as_entry(self.model, self.absent + self.own[rows] * kept)}


@kq.metric(
    quantities={
        "distance": kq.Quantity("how far the answer moves when only the chosen units stay", "", "lower", (0, math.inf)),
        "random_distance": kq.Quantity("the same for as many units at random", bounds=(0, math.inf), baseline=True),
    },
    arrays={"map": kq.Array("1 for the units that the selector keeps", map=True), "logits": "its score for each unit"},
    needs=["loss", "gradients"],
    citation="Chen, Song, Wainwright and Jordan (2018), Learning to explain",
)
def l2x(
    model: kq.Model, batch: kq.Batch, fitted: Learned, *, k: kq.Count = 4, grid: kq.Count = 4, steps: kq.Count = 300
) -> dict[str, Any]:
    """Which few parts of each input are enough for the answer."""
    choice = Choice(model, parts_of(model, batch, grid), fitted.absent, fitted.deviation)
    logits, real = fitted.selector.logits(fitted.weights, choice.features, choice.real)[0], choice.real
    chance = np.full(real.shape, -np.inf)
    chance[real] = np.concatenate([batch.rng(i).random(own.sum()) for i, own in enumerate(real)])
    kept = [(-scores).argsort(axis=1, kind="stable").argsort(axis=1) < k for scores in (logits, chance)]
    feeds = model.feeds(batch.inputs)
    own, *others = (model.answer(feeds, start=choice.start(mask)) for mask in (real, *kept))
    results = {name: model.task.distance(own, x, batch) for name, x in zip(l2x.quantities, others, strict=True)}
    arrays = {"map": kept[0], "logits": logits}
    return results | {name: np.where(real, x, np.nan).reshape(-1, *choice.units.shape) for name, x in arrays.items()}


@l2x.check
def has_a_choice(model: kq.Model, data: kq.Samples, *, k: int, grid: int) -> None:
    count = parts_of(model, data.longest(), grid).units.count
    if k >= count:
        raise kq.Error(f"l2x would keep all of a sample's {count} units. Choose a k below that, or a finer grid.")


@l2x.fit
def learn(model: kq.Model, data: kq.Samples, seed: int, *, k: int, grid: int, steps: int) -> Learned:
    largest = parts_of(model, longest := data.longest(), grid)
    size, task = max(largest.values.size, model.answer(longest.inputs).size), model.task
    chosen = fitting.shuffled(data.ids, seed)[: np.clip(MOST_VALUES // size, 1, MOST_SAMPLES)]
    batches = list(data.batches(len(chosen), indices=chosen))
    parts = [parts_of(model, batch, grid) for batch in batches]
    absent, deviation = usual_values(model, parts)
    choices = [Choice(model, own, absent, deviation) for own in parts]
    feeds = [model.feeds(batch.inputs) for batch in batches]
    wanted = [task.response(model.answer(x)) for x in feeds]
    selector, rng = Selector(largest.units.count, choices[0].features.shape[2]), np.random.default_rng(abs(seed))
    drawn = rng.choice(len(batches), -(-steps // RUN), p=[len(batch) / len(chosen) for batch in batches])
    groups, count = iter(drawn.repeat(RUN)), np.clip(STEP_VALUES // size, LEAST_ROWS, MOST_ROWS)

    def slope(weights: np.ndarray) -> np.ndarray:
        group = next(groups)
        choice, rows = choices[group], rng.integers(len(batches[group]), size=count)
        given = {name: x[rows] for name, x in feeds[group].items()}
        logits, by_weights = selector.logits(weights, choice.features[rows], choice.real[rows])
        mask, by_logits = relaxed(logits, k, rng)
        answer = model.answer(given, start=(start := choice.start(mask, rows)))
        pull = task.response(answer) - wanted[group][rows]  # for probabilities, the divergence's gradient as it is
        pull = pull if task.loss_in_nats else task.response_gradient(answer, pull, batches[group])
        gradient = model.backward(given, pull, start=start, task=task).gradients[model.entry]
        by_mask = choice.totals((channels_first(model, gradient) * choice.own[rows]).sum(axis=1, keepdims=True))[:, 0]
        return by_weights(by_logits(by_mask / (np.abs(by_mask).mean() or 1)))

    return Learned(selector, fitting.adam(slope, selector.start(rng), steps=steps, rate=RATE), absent, deviation)
