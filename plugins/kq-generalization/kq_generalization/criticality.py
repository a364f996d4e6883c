"""Module criticality (Chatterji et al., 2020): how far a module must stay from its initial weights, and how exactly."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np

import kq

ALPHAS = np.linspace(0, 1, 5)
NOISES = 2.0 ** np.arange(-5, 4)  # in units of the root mean square of the module's trained weights
REPLICATES = 200
HELD_BYTES = 2**28  # of the data and its features, which dozens of passes then share


@dataclass(frozen=True)
class Start(kq.Options):
    """The untrained model, which is loaded once for all the layers."""

    initial: Any = None

    def resolve(self, model: kq.Model, data: kq.Samples, layers: list[str], context: kq.Context) -> Self:
        if self.initial is None:
            raise kq.Error("criticality needs its option 'initial': the same network as it was before training.")
        initial = kq.load(self.initial)
        for name in (name for layer in layers for name in model.learned(layer)):
            if name not in initial.weights or initial.weights[name].shape != model.weights[name].shape:
                raise kq.Error(
                    f"The initial model has no weight {name!r} of the shape {model.weights[name].shape}. "
                    "Give the same network as it was before training, exported in the same way."
                )
        return replace(self, initial=initial)


@kq.metric(
    quantities={
        "rewound_error": kq.Quantity("error with the module back at its initial weights", "", None, (0, np.inf)),
        "error_rise": kq.Quantity("that error less the trained model's"),
        "criticality": kq.Quantity("least (alpha x distance / sigma)^2 that keeps the error", "", "lower", (0, np.inf)),
    },
    arrays={
        "error": "for alpha from 0 to 1 in quarters, at no noise and then at each sigma; NaN where it was not needed",
        "sigma": "the standard deviations of the weight noise",
        "weights": "the names of the module's weights",
    },
    needs=["score", "errors"],
    citation="Chatterji, Neyshabur and Sedghi (2020), The intriguing role of module criticality in the generalization "
    "of deep networks",
    version=2,
)
def criticality(
    model: kq.Model,
    data: kq.Samples,
    layer: str,
    seed: int,
    *,
    untrained: Start = Start(),
    tolerance: Annotated[float, kq.Range(above=0, below=1)] = 0.05,
    draws: kq.Count = 3,
) -> dict[str, Any]:
    """How much the model relies on what each module has learned."""
    names, before = model.learned(layer), untrained.initial.weights
    if not names:
        return dict.fromkeys(criticality.quantities, kq.Estimate.undefined("the layer has no weights", len(data)))
    start, end = (np.concatenate([weights[name].ravel() for name in names]) for weights in (before, model.weights))
    ends = np.cumsum([model.weights[name].size for name in names])[:-1]
    sigma = NOISES * np.sqrt(np.mean(end**2))
    wrong = examiner(model, data, names)

    def copy_at(alpha: float, noise: np.ndarray | float = 0) -> kq.Model:
        parts = zip(names, np.split(start + float(alpha) * (end - start) + noise, ends), strict=True)
        return model.with_weights({name: x.reshape(before[name].shape) for name, x in parts})

    noises = [np.random.default_rng([abs(seed), n]).standard_normal(len(end), np.float32) for n in range(draws)]
    errors = np.full((len(ALPHAS), 1 + len(sigma), draws, len(data)), np.nan)
    errors[:, 0] = wrong([*map(copy_at, ALPHAS[:-1]), model])[:, None]
    trained, rows = errors[-1, 0, 0], np.flatnonzero(ALPHAS)
    for level, size in enumerate(sigma.tolist()):
        rise = errors[rows, level].mean(axis=1) - trained
        # Where the error has surely risen too far, more noise will not mend it.
        rows = rows[~(rise.mean(axis=1) > tolerance + 2 * rise.std(axis=1) / np.sqrt(len(data)))]
        for draw, noise in enumerate(noises if len(rows) else []):
            errors[rows, level + 1, draw] = wrong([copy_at(alpha, size * noise) for alpha in ALPHAS[rows]])

    distance = float(np.linalg.norm(end - start))
    return {
        "rewound_error": errors[0, 0, 0] == 1 if "classifier" in model.task.offers else errors[0, 0, 0],
        "error_rise": errors[0, 0, 0] - trained,
        "criticality": bootstrap(
            (errors - trained)[..., np.argsort(data.ids)] / tolerance, sigma / (distance or 1), seed
        ),
        "error": errors.mean(axis=(2, 3)),
        "sigma": sigma,
        "weights": np.array(names),
    }


def examiner(model: kq.Model, data: kq.Samples, names: list[str]) -> Callable[[list[kq.Model]], np.ndarray]:
    """Gives each sample's error under copies of the model, where only the named weights have changed."""
    largest, unchanged = data.longest(), last_block_before(model, names)
    groups = data.groups(size := model.batch_size(largest.inputs))

    def read(number: int) -> tuple[kq.Batch, dict[str, np.ndarray] | None]:
        batch = data.batch(groups[number])
        return batch, model.activations(batch.inputs, unchanged) if unchanged else None

    features = model.activations(largest.inputs, unchanged).values() if unchanged else ()
    held, room = functools.cache(read), HELD_BYTES // (size * sum(x.nbytes for x in (largest.main, *features)))

    def wrong(copies: list[kq.Model]) -> np.ndarray:
        errors = np.empty((len(copies), len(data)))

        def examine(number: int) -> None:
            batch, start = held(number) if number < room else read(number)
            answers = model.device.map(lambda copy: copy.answer(batch.inputs, start=start), copies)
            errors[:, batch.indices] = [model.task.errors(answer, batch) for answer in answers]

        model.device.map(examine, range(len(groups)))
        return errors

    return wrong


def last_block_before(model: kq.Model, names: list[str]) -> list[str]:
    """The deepest block that the weights do not reach, if there is one."""
    reached = next((x.depth for x in model.layers if set(model.learned(x.name)) & set(names)), 0)
    return [block for block in model.select() if model.layer(block).depth < reached][-1:]


def least_cost(rises: np.ndarray, sigma: np.ndarray) -> float:
    """The least (alpha / sigma)^2 at which the rise, in units of the tolerance, stays within 1."""
    if rises[0, 0] <= 1:
        return 0.0
    cost, levels = np.inf, np.concatenate([[0], sigma])
    for alpha, rise in zip(ALPHAS[1:], rises[1:], strict=True):
        if last := np.argmin([*(rise <= 1), False]):
            crosses = last < len(rise) and np.isfinite(rise[last])
            reach = np.interp(1, rise[last - 1 :][:2], levels[last - 1 :][:2]) if crosses else levels[last - 1]
            cost = min(cost, (alpha / reach) ** 2 if reach else np.inf)
    return cost


def bootstrap(rises: np.ndarray, sigma: np.ndarray, seed: int) -> kq.Estimate:
    """The least cost, with an interval from redrawing both the samples and the noise."""
    rng, (draws, n) = np.random.default_rng(abs(seed)), rises.shape[2:]

    def redrawn(count: int) -> np.ndarray:
        return rng.multinomial(count, np.full(count, 1 / count), REPLICATES) / count

    redone = np.einsum("aldr,rd->ral", np.tensordot(rises, redrawn(n), (3, 1)), redrawn(draws))
    replicates = [least_cost(own, sigma) for own in redone]
    return kq.Estimate.from_replicates(least_cost(rises.mean(axis=(2, 3)), sigma), replicates, n)
