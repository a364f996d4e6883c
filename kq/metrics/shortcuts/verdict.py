"""Tells a shortcut from a real part, such as a face or the word "terrible", which carries its class too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import kq

CARRIES = 1 / 3  # beyond the baseline
ALIKE_PICTURES, ALIKE_WORDS = 0.5, 0.8
SWAYS, IDENTICAL = 0.15, 0.95  # less carry is enough for a doubt, where the pieces are all but the same
FEWEST_WORDS = 3  # samples that hold the word. A rare one may stand out by luck
FEWEST_HOSTS = 8  # to say that nothing was found
SAME_PLACE = 0.15  # of the picture's side
PLACES = [["top left", "top", "top right"], ["left", "centre", "right"], ["bottom left", "bottom", "bottom right"]]


class Suspect(NamedTuple):
    """One class's rows and arrays."""

    name: str
    carry: Any
    baseline: Any
    likeness: Any
    sources: list[str]
    boxes: np.ndarray
    words: list[str]

    @property
    def is_text(self) -> bool:
        return self.boxes.shape[1] == 1

    @property
    def carries(self) -> bool:
        return self.carry.value - self.baseline.value >= CARRIES and self.carry.low > self.baseline.high

    @property
    def recurs(self) -> bool:
        if self.is_text:
            return self.likeness.value >= ALIKE_WORDS and self.likeness.n >= FEWEST_WORDS
        return self.likeness.value >= ALIKE_PICTURES

    @property
    def is_weak_mark(self) -> bool:
        sways = self.carry.value - self.baseline.value >= SWAYS and self.carry.low > self.baseline.value
        return sways and not self.is_text and self.likeness.value >= IDENTICAL

    def effect(self, what: str) -> str:
        return (
            f"Pasted into {self.carry.n} samples of other classes, {what} {self.carry.value:.0%} "
            f"[{self.carry.low:.0%}, {self.carry.high:.0%}] of them into {self.name!r}, against "
            f"{self.baseline.value:.0%} for random {'words' if self.is_text else 'pieces'}."
        )

    @property
    def place(self) -> str:
        middles = self.boxes.mean(axis=2)
        if np.ptp(middles, axis=0).max() > SAME_PLACE:
            return "in no fixed place"
        row, column = (3 * middles.mean(axis=0)).astype(int)
        return f"at the {PLACES[row][column]}"


def verdicts_on(report: kq.Report, model: str) -> Iterator[kq.Verdict]:
    who = repr(model) if len(report.models) > 1 else "The model"
    if not (suspects := _suspects(report, model)):
        return
    carriers = [one for one in suspects if one.carries]
    found = [_shortcut(who, x) for x in carriers if x.recurs] or [_shortcut(who, x) for x in suspects if x.is_weak_mark]
    if found := found or [_real_part(who, one) for one in carriers[:1]]:
        yield from (replace(found[0], pictured=model), *found[1:])
        return
    worst = max(suspects, key=lambda one: one.carry.value - one.baseline.value)
    evidence = worst.effect("the strongest pieces turn")
    if worst.carry.n < FEWEST_HOSTS or worst.carry.value - worst.baseline.value >= CARRIES:
        yield kq.Verdict(f"{who} may have a shortcut that so few samples cannot show.", evidence, "Give more samples.")
    else:
        evidence += _untried([*map(str, report.arrays.get((model, "shortcuts", "", "untried"), ()))])
        yield kq.Verdict(f"{who} shows no small shortcut in these samples.", evidence, level="fine")


def _untried(classes: list[str]) -> str:
    if not classes:
        return ""
    named = ", ".join(map(repr, classes[:3])) + f" and {len(classes) - 3} more classes" * (len(classes) > 3)
    return f" Nothing is known of {named}, which no sample was taken for."


def _shortcut(who: str, one: Suspect) -> kq.Verdict:
    seen = f"as in the sample{'s' * (len(one.sources[:2]) > 1)} {' and '.join(map(repr, one.sources[:2]))}"
    if one.is_text:
        quote = f" It is {one.words[0]!r}." if one.words else ""
        return kq.Verdict(
            f"{who} seems to take a shortcut to {one.name!r}: one word decides far more than any other.",
            f"{one.effect('it turns')} It recurs, {seen}.{quote}",
            "Unless the word truly means that class, take it out of the training texts or add it to every class's.",
            "problem",
            quote=quote,
        )
    how = "decides alone" if one.carries else "sways some answers"
    return kq.Verdict(
        f"{who} seems to take a shortcut to {one.name!r}: one small pattern {how}.",
        f"{one.effect('it turns')} Its copies look alike ({one.likeness.value:.2f}, where 1 is identical), and lie "
        f"{one.place}, {seen}.",
        "Look at them. If they show a mark and not the thing itself, take it out of the training pictures or add it to "
        "every class's.",
        "problem" if one.carries else "doubt",
    )


def _real_part(who: str, one: Suspect) -> kq.Verdict:
    quote = f" The strongest: {', '.join(map(repr, one.words))}." if one.words else ""
    kind = "single words" if one.is_text else "small pieces"
    why = "They differ from sample to sample, as real signs of a class do."
    if not one.likeness.value < (ALIKE_WORDS if one.is_text else ALIKE_PICTURES):
        why = "Too few samples hold them to tell a shortcut from a real sign of the class."
    return kq.Verdict(
        f"{who} can be swayed by {kind}, but no recurring shortcut stands out.",
        f"{one.effect('they turn')} {why}{quote}",
        "Check that they belong to the class.",
        quote=quote,
    )


def _suspects(report: kq.Report, model: str) -> list[Suspect]:
    own = report.table.query("metric == 'shortcuts' and model == @model and versus == ''")
    rows = {(row.item, row.quantity): row for row in own.itertuples()}
    arrays = {key[3]: x for key, x in report.arrays.items() if key[:2] == (model, "shortcuts")}
    return [
        Suspect(
            name,
            rows[name, "carry"],
            rows[name, "baseline"],
            rows[name, "likeness"],
            sources := list(filter(None, arrays["sources"][at].tolist())),
            arrays["boxes"][at, : len(sources)],
            list(filter(None, arrays["words"][at].tolist())) if "words" in arrays else [],
        )
        for at, name in enumerate(map(str, arrays.get("classes", ())))
        if name
    ]
