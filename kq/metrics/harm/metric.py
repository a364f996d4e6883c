"""The harm that a copy has done by each layer: the reference goes on from there, and its answer is watched."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import kq
from kq import fitting
from kq.metrics.harm import handover
from kq.metrics.harm.verdict import verdict_on

HELD_BYTES = 2**28  # of features
UNRELATED = 0.3  # features that correlate less may be in an order of their own
NOT_FINITE = "the model's values are not finite"
WHOLE = ("", "")


@kq.metric(
    quantities={
        "changed": kq.Quantity("share of the answers that differ from the reference's", "", "lower", (0, 1)),
        "distance": kq.Quantity("the task's distance from the reference's answer", "", "lower", (0, math.inf)),
        "severity": kq.Quantity("that distance, as a share of the one between two samples", "", "lower", (0, math.inf)),
        "harm": kq.Quantity("the distance when the reference goes on from this layer", "", "lower", (0, math.inf)),
        "added": kq.Quantity("the harm's rise over the previous layer", "", "lower"),
        "sqnr": kq.Quantity("the layer's signal to noise ratio", "dB", "higher", (-math.inf, handover.EXACT)),
    },
    default_passes=12,
)
def harm(
    model: kq.Model,
    data: kq.Samples,
    layers: list[str],
    cuts: list[kq.Cut],
    other: kq.Model,
    other_data: kq.Samples,
    seed: int,
    *,
    tolerance: kq.Positive = 0.01,
) -> dict[tuple[str, str], dict[str, Any]]:
    """What a copy of a model has lost, and which block lost it."""
    tally = Tally(model, other, cuts, len(data))
    for indices in _chunks(other, other_data, cuts, seed):
        tally.add(list(data.batches(len(indices), indices=indices)), other_data.batch(indices))
    return tally.results()


@harm.verdicts
def verdicts(report: kq.Report, *, tolerance: float) -> Iterator[kq.Verdict]:
    reference, *copies = report.models
    return filter(None, (verdict_on(report, copy, reference, tolerance) for copy in copies))


class Tally:
    """Each sample's numbers, by place and quantity, and why some have none."""

    def __init__(self, model: kq.Model, reference: kq.Model, cuts: list[kq.Cut], count: int) -> None:
        self._model, self._reference, self._cuts = model, reference, cuts
        self._values: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.full(count, np.nan))
        self._obstacles: dict[tuple[str, str], str] = {}
        pairs = (pair for cut in cuts for pair in cut.pairs)
        self._handovers = {(own, theirs): handover.Handover(model, own, reference, theirs) for own, theirs in pairs}
        self._contrasts: list[tuple[float, float]] = []  # each with its weight

    def add(self, batches: list[kq.Batch], theirs: kq.Batch) -> None:
        """The model may need several batches for the samples in one of the reference's, if it cannot pad."""
        if self._reference.writer and self._model.writer:  # both follow the reference's text
            theirs = replace(theirs, inputs=(fed := self._reference.feeds(theirs.inputs)))
            batches = [self._following(x, fed, [theirs.indices.index(i) for i in x.indices]) for x in batches]
        partners = {partner: None for _, partner in self._handovers}
        expected = self._reference.activations(theirs.inputs, partners) if partners else {}
        answer: np.ndarray | None
        try:
            last = next((cut.pairs for cut in reversed(self._cuts) if cut.is_complete), ())
            answer = self._reference.answer(theirs.inputs, start={name: expected[name] for _, name in last})
            weight = len(theirs) - 1 + 1e-9  # a lone sample has no other to differ from, so it hardly counts
            self._contrasts.append((self._reference.task.contrast(answer, theirs), weight))
        except kq.Error as error:
            answer = None
            self._rule_out(
                [("", "distance"), ("", "changed"), *((cut.layer, "harm") for cut in self._cuts)], str(error)
            )
        else:
            self._compare_answers(batches, theirs, answer)
        if not self._handovers:
            return
        handed = {partner: x.copy() for partner, x in expected.items()}
        for batch in batches:
            features = self._model.activations(batch.inputs, {own: None for own, _ in self._handovers})
            for (own, partner), way in self._handovers.items():
                if partner in handed and not way.fill(features[own], batch, handed[partner], theirs):
                    del handed[partner]
        for place, cut in enumerate(self._cuts):
            if cut.partner not in handed:
                self._rule_out([(cut.layer, "sqnr"), (cut.layer, "harm")], "the two layers differ in shape")
                continue
            real = self._reference.real_positions(theirs.inputs, cut.partner)
            both = [x if real is None else np.where(real, x, 0) for x in (handed[cut.partner], expected[cut.partner])]
            self._values[cut.layer, "sqnr"][theirs.indices] = handover.sqnr(*both)
            self._values[cut.layer, "likeness"][theirs.indices] = handover.likeness(*both)
            if lacking := [*cut.unmatched, *(name for _, name in cut.bypasses if name not in handed)]:
                self._rule_out(
                    [(cut.layer, "harm")], f"a skip connection from {lacking[0]} has no counterpart of its shape"
                )
            elif answer is not None:
                start = {name: handed[name] for _, name in cut.pairs}
                is_same = all(np.array_equal(x, expected[name]) for name, x in start.items())
                mixed = answer if is_same else self._onward(theirs.inputs, start, self._cuts[place + 1 :])
                self._values[cut.layer, "harm"][theirs.indices] = self._distance(answer, mixed, theirs)

    def results(self) -> dict[tuple[str, str], dict[str, Any]]:
        results = {WHOLE: {name: self._result("", name) for name in ("changed", "distance")}}
        changed, distance = results[WHOLE].values()
        if isinstance(changed, kq.PerSample) and np.isin(changed.values, (0, 1)).all():
            results[WHOLE]["changed"] = np.asarray(changed.values, bool)
        results[WHOLE]["severity"] = distance if isinstance(distance, kq.Estimate) else self._severity()
        before: Any = 0
        for cut in self._cuts:
            if self._is_foreign(cut.layer):
                self._rule_out(
                    [(cut.layer, "harm")], "the features are unrelated, as those of two separate trainings are"
                )
            added = so_far = self._result(cut.layer, "harm")
            if isinstance(so_far, kq.PerSample):
                added, before = kq.PerSample(so_far.values - before, reason=NOT_FINITE), so_far.values
            results[cut.layer, cut.partner] = {"harm": so_far, "added": added, "sqnr": self._result(cut.layer, "sqnr")}
        return results

    def _onward(self, inputs: Any, start: dict[str, np.ndarray], later: list[kq.Cut]) -> np.ndarray:
        """The reference's answer, by graphs from each cut to the next, so that each weight is compiled once."""
        for names in ([name for _, name in cut.pairs] for cut in later if cut.is_complete):
            if new := [name for name in names if name not in start]:
                start = start | self._reference.activations(inputs, new, start=start)
            start = {name: start[name] for name in names}
        return self._reference.answer(inputs, start=start)

    def _following(self, batch: kq.Batch, fed: dict[str, np.ndarray], rows: list[int]) -> kq.Batch:
        text = {name: x[rows] for name, x in fed.items() if name.startswith("decoder_")}
        return replace(batch, inputs=self._model.feeds(batch.inputs, []) | text)

    def _compare_answers(self, batches: list[kq.Batch], theirs: kq.Batch, answer: np.ndarray) -> None:
        model, task, own = self._model, self._reference.task, answer.copy()
        way = handover.Handover(model, model.task.layer.name, self._reference, task.layer.name)
        try:
            for batch in batches:
                if not way.fill(model.answer(batch.inputs), batch, own, theirs) or model.task.name != task.name:
                    raise kq.Error("the two models' answers differ in kind or shape")
        except kq.Error as error:
            self._rule_out([("", "distance"), ("", "changed")], str(error))
            return
        self._values["", "distance"][theirs.indices] = distance = self._distance(answer, own, theirs)
        if (changed := task.changed(answer, own, theirs)) is None:
            self._rule_out([("", "changed")], f"the answers of {task.name} are a matter of degree")
        else:
            self._values["", "changed"][theirs.indices] = np.where(np.isfinite(distance), changed, 1)

    def _distance(self, answer: np.ndarray, own: np.ndarray, batch: kq.Batch) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._reference.task.distance(answer, own, batch)

    def _severity(self) -> kq.PerSample | kq.Estimate:
        contrasts, weights = zip(*self._contrasts, strict=True)
        if not (scale := np.average(contrasts, weights=weights)) > 0:
            return kq.Estimate.undefined("the reference's answers are all 0, or not finite")
        return kq.PerSample(self._values["", "distance"] / scale, reason=NOT_FINITE)

    def _is_foreign(self, layer: str) -> bool:
        """Whether the features are unrelated to the reference's, yet serve the model itself. That is no damage."""
        likeness, so_far = self._values[layer, "likeness"].mean(), self._values[layer, "harm"].mean()
        return bool(abs(likeness) < UNRELATED and so_far > 2 * self._values["", "distance"].mean())

    def _rule_out(self, places: list[tuple[str, str]], reason: str) -> None:
        self._obstacles = dict.fromkeys(places, reason) | self._obstacles

    def _result(self, layer: str, name: str) -> Any:
        if reason := self._obstacles.get((layer, name)):
            return kq.Estimate.undefined(reason)
        return kq.PerSample(
            self._values[layer, name], reason=NOT_FINITE + " or the reference's are 0" * (name == "sqnr")
        )


def _chunks(reference: kq.Model, data: kq.Samples, cuts: list[kq.Cut], seed: int) -> Iterator[list[int]]:
    """Samples that can share a batch of the reference's, as many as memory holds, in a random order."""
    names = {partner: None for cut in cuts for _, partner in cut.pairs} | {reference.logits: None}
    for group in data.groups(len(data), fitting.shuffled(data.ids, seed)):
        size = sum(x.nbytes for x in reference.activations(data.batch(group[:1]).inputs, names).values())
        yield from data.groups(max(1, HELD_BYTES // (3 * size)), group)
