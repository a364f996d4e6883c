"""Shapley interactions of pairs and groups of units (Zhang et al., 2021), and their tree over a sentence."""

import json
from typing import Annotated, Any

import numpy as np

import kq
from kq_attribution import targets
from kq_attribution.game import MOST_EXACT, MOST_PLAYERS, Game

USUAL_GROUP, LARGEST_GROUP = 4, 8
CHUNK_VALUES = 2**22
UNIT = "the answer's units"
ROUNDING = 1e-8  # a squared error this small, against the largest squared Shapley value, is float32's own


@kq.metric(
    quantities={
        "strength": kq.Quantity("root mean square interaction of a pair of units", UNIT, bounds=(0, np.inf)),
        "order_strength": kq.Quantity("the same among a given number of other units", UNIT, bounds=(0, np.inf)),
        "benefit": kq.Quantity("what a group's units add together, beyond what they add alone", UNIT),
        "significance": kq.Quantity("range of that benefit over all splits of the group", UNIT, None, (0, np.inf)),
    },
    arrays={
        "shapley": kq.Array("each unit's Shapley value", map=True),
        "pairs": "the Shapley interaction index of each pair of units",
        "pair_error": "its standard error",
        "orders": "the numbers of other units that are present",
        "pairs_by_order": "each pair's mean interaction at each of those",
        "groups": "for each group, its benefit and its significance",
        "tree": "for sequences, each merge's start, middle and end positions, and its benefit",
        "brackets": kq.Array("for text, the tree as nested brackets", shows_inputs=True),
        "explained": targets.EXPLAINED,
    },
    needs=["explanation"],
    citation="H. Zhang et al. (2021), Interpreting multivariate Shapley interactions in DNNs; "
    "D. Zhang et al. (2021), Building interpretable interaction trees for deep NLP models; "
    "H. Zhang et al. (2021), Interpreting and boosting dropout from a game-theoretic view",
)
def interactions(
    model: kq.Model,
    batch: kq.Batch,
    fitted: np.ndarray,
    *,
    target: targets.Target = "predicted",
    grid: Annotated[int, kq.Range(at_least=2)] = 3,
    units: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    orders: np.ndarray | None = None,
    baseline: float | np.ndarray | None = None,
    draws: Annotated[int, kq.Range(at_least=4)] = 16,
) -> dict[str, Any]:
    """Which parts of the input matter together, beyond what they do alone."""
    samples = batch.data.batches(1, seed=batch.seed, indices=batch.indices)
    found = model.device.map(lambda x: explain(model, x, fitted, target, grid, units, groups, orders, draws), samples)
    results = {name: np.array([one[name] for one in found]) for name in found[0]}
    strength, precise = results["strength"], results.pop("precise")
    why = np.select(
        [np.isnan(strength), ~precise], ["it has one unit", "a pair's error passes its size, so raise draws"], ""
    )
    return results | {"strength": kq.PerSample(strength, converged=precise, reason=why)}


@interactions.check
def is_small_enough(
    model: kq.Model, data: kq.Samples, *, target: Any, grid: int, units: Any, groups: Any, orders: Any, baseline: Any
) -> None:
    targets.check_target(model, data, target=target)
    longest = data.longest()
    x, cells, playing = layout(model, longest, grid, units)
    if len(playing) > MOST_PLAYERS:
        raise kq.Error(
            f"interactions takes up to {MOST_PLAYERS} units, as its cost grows with their square, and the sample "
            f"{longest.ids[0]!r} has {len(playing)}. Shorten it, or join units with a coarser grid or with units."
        )
    for group in [] if groups is None else list(groups) or [[]]:
        if np.ndim(group) != 1 or not 2 <= len(set(group) & set(range(cells.count))) == len(group) <= LARGEST_GROUP:
            raise kq.Error(
                f"groups is a list of lists, each with 2 to {LARGEST_GROUP} different unit numbers below "
                f"{cells.count}, and {group!r} is not one."
            )
    if orders is not None and not np.isin(orders, np.arange(len(playing) - 1)).all():
        raise kq.Error(f"orders is a list of whole numbers from 0 to {len(playing) - 2}, and {orders} is not one.")
    sizes = zip(np.shape(baseline)[::-1], x.shape[::-1], strict=False)
    if np.ndim(baseline) >= x.ndim or any(size not in (1, full) for size, full in sizes):
        raise kq.Error(f"baseline must be a number, or broadcast to one sample's shape {x.shape[1:]}.")


@interactions.fit
def absent(model: kq.Model, data: kq.Samples, *, baseline: Any) -> np.ndarray:
    """What stands for an absent unit: a zero embedding, or else each channel's mean over the data."""
    if baseline is not None or model.signature.inputs[0].is_token_ids:
        return np.asarray(0 if baseline is None else baseline, np.float32)
    over = tuple(axis for axis, role in enumerate(model.layer(model.entry).axes) if role != "channel")
    means = []
    for sample in data.batches(1):
        x, real = model.activations(sample.inputs, model.entry), model.real_positions(sample.inputs, model.entry)
        means.append(x[model.entry].mean(over, keepdims=True, where=True if real is None else real))
    return np.mean(means, axis=0)


@interactions.summary
def by_order(values: dict[str, np.ndarray], *, orders: Any) -> dict[str, Any]:
    strengths = values["_by_order"].T
    orders = np.arange(len(strengths)) if orders is None else np.unique(orders).astype(int)
    each = (kq.PerSample(x, reason="it has too few units").mean(may_be_counts=False) for x in strengths)
    return {"order_strength": {f"order {s}": x for s, x in zip(orders, each, strict=True)}, "orders": orders}


def layout(model: kq.Model, sample: kq.Batch, grid: int, units: Any) -> tuple[np.ndarray, kq.Units, np.ndarray]:
    """One sample's values, its units, and the numbers of those that play: no padding, nor a sentence's end marks."""
    x = model.activations(sample.inputs, model.entry)[model.entry]
    cells = kq.Units.of(
        x.shape[1:], model.layer(model.entry).axes[1:], grid, sample.units(grid) if units is None else units
    )
    real = model.real_positions(sample.inputs, model.entry)
    playing = np.arange(cells.count) if real is None else np.flatnonzero(cells.total(real))
    if units is None and (tokenizer := model.signature.card.tokenizer):
        marks = [token["id"] for token in json.loads(tokenizer.definition)["added_tokens"] if token["special"]]
        is_word = ~np.isin(sample.main[0, playing], marks)
        playing = playing[is_word.argmax() : len(playing) - is_word[::-1].argmax()]
    return x, cells, playing


def explain(
    model: kq.Model,
    sample: kq.Batch,
    absent: np.ndarray,
    target: Any,
    grid: int,
    units: Any,
    groups: Any,
    orders: Any,
    draws: int,
) -> dict[str, Any]:
    x, cells, playing = layout(model, sample, grid, units)
    aim = model.aim(sample, target)

    def payoff(present: np.ndarray) -> np.ndarray:
        missing = np.zeros((len(present), cells.count + 1), bool)  # the last is for what lies in no unit
        missing[:, playing] = ~present
        step = max(1, CHUNK_VALUES // max(x.size, aim.weights.size))
        parts = (missing[start : start + step].take(cells.index, axis=1) for start in range(0, len(missing), step))
        return np.concatenate([aim.value(model.entry, np.where(part, absent, x)) for part in parts])

    game = Game(payoff, len(playing), draws, sample.rng(0))
    shapley, (pairs, errors) = np.full(cells.count, np.nan), np.full((2, cells.count, cells.count), np.nan)
    shapley[playing] = game.gains(game.players, game.contexts) @ game.weights
    a, b = np.triu_indices(len(playing), 1)
    index, error = game.mean(game.synergies(game.players[a], game.players[b], game.contexts))
    for i, j in ((playing[a], playing[b]), (playing[b], playing[a])):
        pairs[i, j], errors[i, j] = index, error

    are_free = cells.count <= MOST_EXACT and not model.signature.padding  # for every sample, as all are exact
    orders = np.arange(cells.count - 1 if are_free else 1) if orders is None else np.unique(orders).astype(int)
    of_orders, strengths = np.full((len(orders), *pairs.shape), np.nan, np.float32), np.full(len(orders), np.nan)
    for row, order in enumerate(orders[orders <= len(playing) - 2]):
        means, variances = game.of_order(game.players[a], game.players[b], order)
        of_orders[row, playing[a], playing[b]] = of_orders[row, playing[b], playing[a]] = means
        strengths[row] = np.sqrt(max(np.mean(means**2 - variances), 0))

    groups = [playing[np.argsort(-np.abs(shapley[playing]))[:USUAL_GROUP]]] if groups is None else groups
    by_group = np.array(
        [
            game.group(np.searchsorted(playing, group).tolist()) if np.isin(group, playing).all() else [np.nan] * 2
            for group in groups
        ]
    )
    squares, noise = (np.mean(values**2) if len(a) else np.nan for values in (index, error))
    results = {
        "strength": np.sqrt(np.maximum(squares - noise, 0)),  # sampling noise alone would look like interaction
        "precise": not noise > max(squares / 2, ROUNDING * np.nanmax(shapley**2)),
        "benefit": by_group[:, 0].mean(),
        "significance": by_group[:, 1].mean(),
        "shapley": shapley.reshape(cells.shape),
        "pairs": pairs,
        "pair_error": errors,
        "pairs_by_order": of_orders,
        "_by_order": strengths,
        "groups": by_group,
        "explained": aim.captions[0],
    }
    is_sequence = "token" in cells.axes and units is None
    return results | (tree(model, game, sample, playing, cells.count) if is_sequence else {})


def tree(model: kq.Model, game: Game, sample: kq.Batch, playing: np.ndarray, length: int) -> dict[str, Any]:
    merges, words = np.full((length - 1, 4), np.nan), sample.data.words(sample.indices[0])
    real = model.real_positions(sample.inputs, model.entry)
    places = np.arange(length) if real is None else real.ravel().cumsum() - 1  # among the words, which skip padding
    phrases = [words[places[position]] if words else str(position) for position in playing]
    for row, (start, middle, end, benefit) in zip(merges, game.merges(), strict=False):
        row[:] = playing[start], playing[middle], playing[end - 1] + 1, benefit
        phrases[start] = f"({phrases[start]} {phrases[middle]})"
    return {"tree": merges, "brackets": phrases[0]}
