"""Strict information discarding (Ma et al., 2019)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import kq
from kq.metrics.foreground import excess, flat, kept_for_excess, mean_where, why_undefined


@kq.metric(
    quantities={
        "entropy": kq.Quantity("input information discarded", "nats"),
        "concentration": kq.Quantity(
            "how much more of the background is discarded than of the object", "nats", "higher"
        ),
        "excess_concentration": kq.Quantity("concentration beyond what the object's position earns", "nats", "higher"),
    },
    arrays={
        "sigma": kq.Array(
            "the noise that each unit can take",
            map=True,
            log=True,
            highlight="low",
            relative_to="scale",
            captions="answer",
        ),
        "answer": "the class that a classifier gives each sample",
        "error": "how far each unit's ln sigma is likely to be from the fully solved one",
        "distortion": "the distortion on fresh noise, as a share of the budget",
        "passes": "the draws that the solve took",
    },
    citation="Ma, Zhang, Zhou and Zhang (2019), Quantifying layerwise information discarding of neural networks",
    version=3,
    default_passes=200,
)
def sid(
    model: kq.Model, batch: kq.Batch, layer: str, *, problem: kq.NoiseProblem = kq.NoiseProblem()
) -> dict[str, Any]:
    """How much of the input each layer discards, and where."""
    solution = problem.solve(model, batch, layer)
    results = {"entropy": solution.mean_entropy(), **solution.arrays(), "answer": _answers(model, batch)}
    if batch.masks is None:
        return results
    masks = flat(problem.foreground(model, batch))
    own = solution.score(lambda entropy: concentration(entropy, masks), why_undefined(masks))
    return results | {"concentration": own} | kept_for_excess(solution, masks, own)


@sid.summary
def excess_concentration(values: dict[str, np.ndarray], data: kq.Samples) -> dict[str, Any]:
    if "masks" not in data.has:
        return {}
    return {"excess_concentration": excess(lambda entropy, _, masks: concentration(entropy, masks), values, data.ids)}


@sid.verdicts
def on_the_object(report: kq.Report) -> Iterator[kq.Verdict]:
    """Of the last model, at its deepest layer with a result. The map can miss the object, so the worst is a doubt."""
    name = [*report.models][-1]
    rows = report.table.query("metric == 'sid' and quantity == 'excess_concentration' and versus == '' and n > 1")
    rows = rows[(rows.model == name) & (rows.status != "undefined")]
    if rows.empty:
        return
    row = rows.loc[rows.layer.map(report.models[name].layers.index).idxmax()]
    who = repr(name) if len(report.models) > 1 else "The model"
    evidence = f"At {row.layer}, its excess concentration is {row.value:.2f} nats [{row.low:.2f}, {row.high:.2f}]."
    if row.low > 0:
        yield kq.Verdict(f"{who} keeps the object better than its position explains.", evidence, level="fine")
    else:
        remedy = "Give more samples, or check with bottleneck. On vision transformers, this map often misses it."
        yield kq.Verdict(f"{who} does not clearly keep the object better than the rest.", evidence, remedy, "doubt")


def concentration(entropy: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return mean_where(entropy, masks == 0) - mean_where(entropy, masks == 1)


def _answers(model: kq.Model, batch: kq.Batch) -> np.ndarray:
    """One pass serves all the layers."""
    if "classifier" not in model.task.offers:
        return np.full(len(batch), "")
    if (key := ("answers", id(model))) not in batch.cache:
        batch.cache[key] = model.aim(batch).captions
    return batch.cache[key]
