"""How well the model answers, by its task's own score."""

import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

import kq

MOST_QUOTED = 12  # classes in a class map that a verdict spells out
WORDS = {"k": "success rate", "iou": "overlap (iou)", "r2": "R²", "average_precision": "average precision"}


@kq.metric(
    quantities={},  # see `declare_tasks`
    needs=["score"],
    default_passes=1,
    citation="Valsamara, Mademlis and Pitas, Quantifying the knowledge in deep neural networks: an overview, eq. 6-8",
    version=2,
)
def success_rate(model: kq.Model, batch: kq.Batch) -> dict[str, Any]:
    """How often the model is right, class by class, or how close it comes."""
    answer = model.task.scored(model, batch)
    if not np.isfinite(answer.reshape(len(batch), -1).max(axis=1)).all():
        raise kq.Error("The model's output is not finite. Check the inputs' preprocessing.")
    return model.task.judge(answer, batch)


@success_rate.summary
def scored(values: dict[str, np.ndarray], model: kq.Model, data: kq.Samples, seed: int) -> dict[str, Any]:
    return model.task.score(values, data, seed)


@success_rate.verdicts
def failures(report: kq.Report) -> Iterator[kq.Verdict]:
    """Of the last model, since a first checkpoint is meant to be at chance."""
    rows = [x for x in report.table.itertuples() if (x.metric, x.versus, x.status) == ("success_rate", "", "ok")]
    if not rows:
        return
    name = rows[-1].model
    rows, who = [x for x in rows if x.model == name], "The model" if rows[0].model == name else repr(name)
    if (order := report.arrays.get((name, "success_rate", "", "class_map"))) is not None:
        yield _reordered(who, order)
        return
    measured = {x.quantity for x in rows}
    chance = sum(x.value for x in rows if x.quantity == "chance")  # a label's recall says nothing: "always" gets 1
    for quantity in sorted(measured & {"average_precision"} or measured & {"k", "iou", "r2"}):
        whole, *parts = (x for x in rows if x.quantity == quantity)
        parts.sort(key=lambda x: x.value)
        constant = chance if quantity not in ("k", "iou") else 1 / len(parts) if len(parts) > 1 else -np.inf
        failing = [x for x in parts if x.high < whole.value / 2]
        if whole.low <= constant:
            is_sure = whole.high < (1 + constant) / 2 or whole.value < -1
            yield kq.Verdict(
                f"{who} does {'little or no' if is_sure else 'not clearly do'} better than one fixed answer.",
                f"Its mean {WORDS[quantity]} is {_written(whole)}, where a fixed answer gets up to {constant:.2f}.",
                "Check the preprocessing, and that the labels are the model's." if is_sure else "Give more samples.",
                "problem" if is_sure else "doubt",
            )
        elif failing:
            worst, more = failing[0], f" and {len(failing) - 1} more" if len(failing) > 1 else ""
            yield kq.Verdict(
                f"{who} fails on {worst.item!r}{more}.",
                f"Its {WORDS[quantity]} there is {_written(worst)}, against {whole.value:.2f} on average.",
                "Check those samples' labels, and whether training held enough like them.",
                "problem",
            )
        elif quantity == "k" and whole.value < 0.5:
            yield kq.Verdict(
                f"{who} beats one fixed answer, but gets most samples wrong.",
                f"Its mean success rate is {_written(whole)}.",
                "If it should do better, check the preprocessing and the labels.",
                "doubt",
            )
        elif len(parts) > 1 and parts[0].value >= whole.value / 2:  # else its samples are too few to tell
            yield kq.Verdict(
                f"{who} has no class or output on which it clearly does far worse than on the rest.", level="fine"
            )
        elif quantity != "k":
            yield kq.Verdict(f"{who} does clearly better than one fixed answer.", level="fine")


def _reordered(who: str, order: np.ndarray) -> kq.Verdict:
    is_short = len(order) <= MOST_QUOTED and not set("=,") & set("".join(order.ravel()))
    pairs = shlex.quote(",".join(map("=".join, order))) if is_short else "with the pairs in the array 'class_map'"
    return kq.Verdict(
        f"{who} seems to number its classes otherwise than the labels do.",
        "Most samples of a class get one answer, but for some classes it is not the output that kq took for theirs.",
        f"If training used that order, give class_map=, or --class-map {pairs}",
        "problem",
    )


def _written(row: Any) -> str:
    return f"{row.value:.2f} [{row.low:.2f}, {row.high:.2f}]"


def declare_tasks() -> None:
    """The quantities are the tasks', which are known only once every plugin has loaded."""
    tasks = kq.Task.installed().values()
    success_rate.quantities = {name: x for task in tasks for name, x in task.quantities.items()}
    success_rate.arrays = {name: kq.Array(x) for task in tasks for name, x in task.arrays.items()}
