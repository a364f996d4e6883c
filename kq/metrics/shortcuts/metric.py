"""Small pieces of the input that carry the answer alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import numpy as np

import kq
from kq.metrics.shortcuts.picture import gallery
from kq.metrics.shortcuts.pieces import Pieces
from kq.metrics.shortcuts.trials import CHOSEN, MOST_CLASSES, Search
from kq.metrics.shortcuts.verdict import verdicts_on
from kq.metrics.shortcuts.windows import Windows
from kq.metrics.shortcuts.words import Words

SHARE = (0, 1)
Size = Annotated[float, kq.Range(above=0, at_most=0.25)]


@kq.metric(
    quantities={
        "carry": kq.Quantity("share of samples that take a class when its piece is pasted in", "", "lower", SHARE),
        "baseline": kq.Quantity("carry of pieces from random places", bounds=SHARE, baseline=True),
        "likeness": kq.Quantity("how much a class's strongest pieces look alike", bounds=SHARE, baseline=True),
    },
    arrays={
        "map": kq.Array("what speaks for the answer, as a share of the sample's peak", map=True),
        "explained": "the class that the model gives each sample",
        "untried": "the classes that the model gives no sample, and whose pieces are therefore unknown",
        "classes": "the classes that were tried, the worst first. The arrays below have a row for each",
        "mean_map": "the mean map of the class's samples",
        "sources": "the samples that its pieces were cut from",
        "boxes": "where each piece starts and ends along each axis, as shares of its sample",
        "words": kq.Array("its strong words, the strongest first", shows_inputs=True),
    },
    needs=["classifier", "gradients"],
    default_passes=14,
)
def shortcuts(model: kq.Model, batch: kq.Batch, fitted: np.ndarray, *, size: Size = 0.02) -> dict[str, Any]:
    """Whether a small piece of the input, such as a watermark or a word, decides the answer alone."""
    maps, boxes = _pieces(batch.data, fitted, size).find(model, batch, aim := model.aim(batch))
    if not np.isfinite(aim.answer.max(axis=1)).all():
        raise kq.Error("The model's output is not finite. Check the inputs' preprocessing.")
    peaks = np.nan_to_num(maps).max(axis=tuple(range(1, maps.ndim)), keepdims=True)
    results = {"map": maps / np.where(peaks > 0, peaks, 1), "explained": aim.captions}
    return results | {"_boxes": boxes, "_predicted": aim.answer.argmax(axis=1)}


@shortcuts.check
def has_pieces(model: kq.Model) -> None:
    if not ((main := model.signature.inputs[0]).is_image or main.is_token_ids):
        raise kq.Error(
            f"shortcuts measures models of pictures or text, and this one's input has the axes {main.axes}. For a "
            "table, the map of sid at the logits shows which columns the answer rests on."
        )


@shortcuts.fit
def layout(data: kq.Samples) -> np.ndarray:
    return Words.frame_of(data) if data.signature.inputs[0].is_token_ids else Windows.smallest(data)


@shortcuts.summary
def tried(
    model: kq.Model,
    data: kq.Samples,
    fitted: np.ndarray,
    values: dict[str, np.ndarray],
    seed: int,
    context: kq.Context,
    *,
    size: Size,
) -> dict[str, Any]:
    pieces, predicted = _pieces(data, fitted, size), values["_predicted"]
    found, count = Search(model, pieces, predicted, seed).findings(values["_boxes"]), len(np.unique(predicted))
    if not found:
        why = "the model gives all the samples one class" if count == 1 else "there are too few samples"
        return dict.fromkeys(shortcuts.quantities, kq.Estimate.undefined(why))
    if count > MOST_CLASSES:
        context.note(f"shortcuts screened {count} classes, and confirmed the {MOST_CLASSES} most suspect.")
    every = _names(model, data, predicted)
    names = [every[one.label] for one in found]
    results: dict[str, Any] = {
        quantity: {name: getattr(one, quantity) for name, one in zip(["", *names], [found[0], *found], strict=True)}
        for quantity in shortcuts.quantities
    }
    maps = np.stack([np.ma.masked_invalid(values["map"][predicted == x.label]).mean(0).filled(np.nan) for x in found])
    boxes = [[pieces.extent(piece) for piece in one.pieces] for one in found]
    results |= {"classes": names, "mean_map": maps, "boxes": _filled(boxes, np.full_like(boxes[0][0], np.nan))}
    results["untried"] = np.delete(every, predicted)
    results["sources"] = _filled([[data.ids[piece.sample] for piece in one.pieces] for one in found], "")
    if isinstance(pieces, Words):
        return results | {"words": _filled([list(map(pieces.word, one.strong)) for one in found], "")}
    return results | {"The pieces that carry most": gallery(pieces, found, names, maps)}


@shortcuts.verdicts
def accused(report: kq.Report) -> Iterator[kq.Verdict]:
    """Of checkpoints, only the last is judged."""
    for name in [*report.models][-1 if report.axis == "model" else 0 :]:
        yield from verdicts_on(report, name)


def _pieces(data: kq.Samples, layout: np.ndarray, size: float) -> Pieces:
    return Words(data, layout) if data.signature.inputs[0].is_token_ids else Windows(data, layout, size)


def _names(model: kq.Model, data: kq.Samples, predicted: np.ndarray) -> list[str]:
    """The model's names for its classes, or else the data's. Two classes with one name get their numbers too."""
    known = {}
    if not model.task.names:
        with suppress(kq.Error):  # labels are not needed, so they may be missing or of other classes
            known = _borne_out(data, predicted)
    names = [known.get(label) or model.task.name_of(label) for label in range(model.task.width)]
    uses = Counter(names)
    return [f"{name} ({label})" if uses[name] > 1 else name for label, name in enumerate(names)]


def _borne_out(data: kq.Samples, predicted: np.ndarray) -> dict[int, str]:
    """Which output a name belongs to is a guess without a class map, so it counts only where the answers agree."""
    labels = data.model_labels()
    agree = (labels == predicted) | bool(data.class_map)
    examples = {label: i for i, label in enumerate(labels.tolist())}
    return {label: data.label_name(i) for label, i in examples.items() if agree[labels == label].mean() >= 0.5}


def _filled(rows: list[list[Any]], blank: Any) -> np.ndarray:
    return np.array([(row + [blank] * CHOSEN)[:CHOSEN] for row in rows])
