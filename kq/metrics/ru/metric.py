"""Reconstruction uncertainty (Ma et al., 2019)."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import kq
from kq import fitting
from kq.metrics.ru.decoder import FOLDS, Given, Ridge, Site, mean_inputs, own_layout
from kq.metrics.ru.picture import SHOWN, reconstructions

FEWEST_SAMPLES = 2 * FOLDS
SOLVED_VALUES = 256 * 3 * 224 * 224  # by default, the samples that get a noise solve hold at most this many values
FEWEST_DRAWS, ERRORS_PER_UNIT = 4, 64  # the logarithm of a mean of few squares would come out too low
ROUNDING = 1e-7
BUILT_IN = ("nonlinear", "linear")


@dataclasses.dataclass(frozen=True)
class Fitted:
    site: Site
    decoder: Ridge | Given
    means: np.ndarray  # by fold
    folds: np.ndarray  # by sample
    solved: np.ndarray  # by sample

    def reconstruct(self, model: kq.Model, batch: kq.Batch, layer: str, inputs: np.ndarray) -> np.ndarray:
        """Send these values through the model in place of the batch's own, and decode them."""
        start = {self.site.name: own_layout(model.layer(self.site.name), inputs)}
        features = model.activations(batch.inputs, layer, start=start)[layer]
        real = model.real_positions(batch.inputs, layer)
        features = model.layer(layer).channels_first(features if real is None else features * real)
        return self.decoder(features, self.folds[batch.indices], inputs.shape)


@kq.metric(
    quantities={
        "entropy": kq.Quantity("input information that a decoder cannot recover", "nats"),
        "decoder_error": kq.Quantity(
            "squared error on held-out samples, relative to predicting the mean", bounds=(0, math.inf)
        ),
    },
    arrays={
        "sigma": kq.Array(
            "the error of each unit's reconstruction", map=True, log=True, highlight="low", relative_to="scale"
        ),
        "error": "the standard error of each unit's ln sigma",
    },
    needs=["features"],
    citation="Ma, Zhang, Zhou and Zhang (2019), Quantifying layerwise information discarding of neural networks",
    version=2,
)
def ru(
    model: kq.Model,
    batch: kq.Batch,
    layer: str,
    fitted: Fitted,
    *,
    decoder: Any = "nonlinear",
    solves: kq.Count | None = None,
    problem: kq.NoiseProblem = kq.NoiseProblem(),
) -> dict[str, Any]:
    """How much of the input can be recovered from each layer, and where."""
    inputs, real = fitted.site.read(model, batch)
    guesses = {
        "_error": fitted.reconstruct(model, batch, layer, inputs),
        "_baseline": fitting.window(fitted.means[fitted.folds[batch.indices]], inputs.shape[2:]),
    }
    weights = fitted.site.inverse_scale * real
    results: dict[str, Any] = {
        name: np.square((guess - inputs) * weights).reshape(len(batch), -1).sum(axis=1, dtype=float)
        for name, guess in guesses.items()
    }

    solved = fitted.solved[batch.indices]
    sigma, entropy, error = np.full((3, len(batch), *problem.units_of(model, batch).shape), np.nan, np.float32)
    skipped = f"noise is solved for a random {fitted.solved.sum()} samples, and the option solves sets that number"
    unsolved = kq.PerSample(np.full(len(batch), np.nan), reason=np.array(skipped, object))
    mean = {name: column.copy() for name, column in unsolved.columns().items()}
    if solved.any():
        # Only the whole batch's solve can be shared with other metrics.
        part = batch if solved.all() else batch.data.batch(np.compress(solved, batch.indices).tolist(), seed=batch.seed)
        found = _under_noise(
            model, part, layer, fitted, problem.solve(model, part, layer), inputs[solved], real[solved]
        )
        sigma[solved], entropy[solved], error[solved] = found.sigma, found.entropy, found.error
        for name, column in found.mean_entropy().columns().items():
            mean[name][solved] = column
    mean["reason"] = mean["reason"].astype(str)
    return results | {"entropy": kq.PerSample(**mean), "sigma": sigma, "error": error, "_entropy": entropy}


def _under_noise(
    model: kq.Model,
    batch: kq.Batch,
    layer: str,
    fitted: Fitted,
    solution: kq.Solution,
    inputs: np.ndarray,
    real: np.ndarray,
) -> kq.Solution:
    """The solution, with the reconstruction's error under its noise in place of that noise."""
    site, units = model.layer(fitted.site.name), solution.units
    sigma = site.channels_first(units.expand(solution.sigma) * solution.gains)
    per_unit = inputs.shape[1] if "token" in site.axes else inputs[0].size / units.count  # whatever the padding
    draws = max(FEWEST_DRAWS, math.ceil(ERRORS_PER_UNIT / per_unit))
    streams = [batch.rng(i, "reconstruction") for i in range(len(batch))]
    noise, squares = np.zeros_like(inputs), np.zeros(inputs.shape)
    for _ in range(draws):
        for own, stream, kept in zip(noise, streams, real[:, 0], strict=True):
            own[:, kept] = stream.standard_normal((len(own), kept.sum()), np.float32)
        squares += np.square(fitted.reconstruct(model, batch, layer, inputs + sigma * noise) - inputs)
    squares = own_layout(site, squares / draws) / np.where(solution.gains > 0, solution.gains, np.inf) ** 2
    growth = np.maximum(np.sqrt(units.mean(squares)) / solution.sigma, ROUNDING)
    # The solver's error counts as far as the noise is the cause of the reconstruction's, and these draws add theirs.
    caused = np.minimum(growth**-2, 1)
    luck = np.random.default_rng(0).standard_normal((len(solution.wander), 1, units.count)) / math.sqrt(
        2 * draws * per_unit
    )
    return dataclasses.replace(
        solution,
        sigma=solution.sigma * growth,
        entropy=solution.entropy + np.log(growth),
        wander=np.sqrt(caused) * luck.reshape(-1, 1, *units.shape) + caused * solution.wander,
        lag=caused * solution.lag,
    )


@ru.check
def can_decode(model: kq.Model, data: kq.Samples, layers: list[str], decoder: Any, problem: kq.NoiseProblem) -> None:
    import scipy.linalg  # noqa: F401 - its BLAS must be loaded before the engine shares out the threads

    site, batch = _site(model, problem), data.batch([0])
    for layer in layers:
        if given := _given(model, layer, site, decoder):
            features = model.layer(layer).channels_first(model.activations(batch.inputs, layer)[layer])
            given(features, np.zeros(1, int), site.read(model, batch)[0].shape)
        elif len(data) < FEWEST_SAMPLES:
            raise kq.Error(
                f"ru fits its decoders to the data, so it needs at least {FEWEST_SAMPLES} samples, not {len(data)}. "
                "Give more (hundreds are better), or a trained model as the option decoder."
            )


@ru.fit
def fit_decoder(
    model: kq.Model,
    data: kq.Samples,
    features: kq.Features,
    layer: str,
    seed: int,
    decoder: Any,
    solves: int | None,
    problem: kq.NoiseProblem,
) -> Fitted:
    site = _site(model, problem)
    made: Ridge | Given
    if given := _given(model, layer, site, decoder):
        made, means = given, mean_inputs(model, data, site, seed)
    else:
        made, means = Ridge.fit(model, data, features, layer, site, decoder == "linear", seed)
    solves = solves or max(FEWEST_SAMPLES, SOLVED_VALUES // site.read(model, data.longest())[0].size)
    solved = np.isin(np.arange(len(data)), fitting.shuffled(data.ids, seed)[:solves])
    return Fitted(site, made, means.held_out(), fitting.folds(data.ids, FOLDS, seed), solved)


@ru.summary
def error_and_picture(
    values: dict[str, np.ndarray],
    model: kq.Model,
    data: kq.Samples,
    layer: str,
    fitted: Fitted,
    problem: kq.NoiseProblem,
) -> dict[str, Any]:
    shown = []
    for i in np.flatnonzero(fitted.solved)[:SHOWN]:
        batch = data.batch([i])
        inputs, real = fitted.site.read(model, batch)
        pair = np.concatenate([inputs, fitted.reconstruct(model, batch, layer, inputs)])
        if pair.ndim == 2:  # a table's columns each have their own origin and unit
            pair = (pair - fitted.means[fitted.folds[i]]) * fitted.site.inverse_scale
        sigma = np.exp(values["_entropy"][i] - kq.GAUSSIAN_ENTROPY)
        if pair.ndim == 3:
            pair, sigma = pair[..., real[0, 0]], sigma[np.isfinite(sigma) | np.isnan(sigma).all()]
        shown.append((data.ids[i], None if problem.at else data.picture(i), pair, sigma))
    baseline = values["_baseline"] * (len(data) > 1)
    error = kq.Estimate.ratio_of_sums(
        values["_error"], baseline, "no two samples differ, so their mean is no yardstick"
    )
    return {"decoder_error": error, "reconstructions": functools.partial(reconstructions, shown)}


def _site(model: kq.Model, problem: kq.NoiseProblem) -> Site:
    site, scale = model.layer(problem.at or model.entry), np.asarray(problem.scale, float)
    return Site(site.name, site.channels_first(scale[None])[0] if scale.ndim else scale)


def _given(model: kq.Model, layer: str, site: Site, decoder: Any) -> Given | None:
    """The user's decoder for this layer, or None where one is to be fitted."""
    if isinstance(decoder, Mapping):
        if layer not in decoder:
            raise kq.Error(f"ru.decoder has no entry for {layer!r}. Add one, or leave that layer out.")
        decoder = decoder[layer]
    if isinstance(decoder, str) and decoder in BUILT_IN:
        return None
    if not (isinstance(decoder, kq.Model) or (isinstance(decoder, str | os.PathLike) and os.path.exists(decoder))):  # noqa: PTH110
        raise kq.Error(
            f"ru.decoder must be 'nonlinear', 'linear', a model's file or what kq.load returns, not {decoder!r:.60}."
        )
    return Given(kq.load(decoder), model.layer(layer), model.layer(site.name))
