"""Small pieces of the input that carry the answer alone."""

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
        raise kq.Error(f"shortcuts measures models of pictures or text, and this one's input has the axes {main.axes}.")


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
    names = _names(model, data, [one.label for one in found])
    results: dict[str, Any] = {
        quantity: {name: getattr(one, quantity) for name, one in zip(["", *names], [found[0], *found], strict=True)}
        for quantity in shortcuts.quantities
    }
    maps = np.stack([np.ma.masked_invalid(values["map"][predicted == x.label]).mean(0).filled(np.nan) for x in found])
    boxes = [[pieces.extent(piece) for piece in one.pieces] for one in found]
    results |= {"classes": names, "mean_map": maps, "boxes": _filled(boxes, np.full_like(boxes[0][0], np.nan))}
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


def _names(model: kq.Model, data: kq.Samples, labels: list[int]) -> list[str]:
    """The model's names for its classes, or else the data's. Two classes with one name get their numbers too."""
    known = {}
    if not model.task.names:
        with suppress(kq.Error):  # labels are not needed, so they may be missing or of other classes
            known = {label: data.label_name(i) for i, label in enumerate(data.model_labels().tolist())}
    names = [known.get(label) or model.task.name_of(label) for label in labels]
    return [f"{name} ({label})" if names.count(name) > 1 else name for name, label in zip(names, labels, strict=True)]


def _filled(rows: list[list[Any]], blank: Any) -> np.ndarray:
    return np.array([(row + [blank] * CHOSEN)[:CHOSEN] for row in rows])
