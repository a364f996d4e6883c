"""Chooses each class's pieces on one half of the samples, and confirms them on the other.

A host is a sample of another class, into which a piece is pasted.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import kq
from kq import fitting
from kq.metrics.shortcuts.pieces import Piece, Pieces, one_a_sample

FIRST_HOSTS, FINAL_HOSTS = 2, 8  # for every piece, and for the finalists
FEW_HOSTS, MOST_HOSTS = 12, 64  # to confirm. A class that takes none of the few is tried no further
MOST_CLASSES, FINALISTS, CHOSEN = 12, 8, 4
AT_ONCE = 64  # pasted samples in memory


class Trial(NamedTuple):
    piece: Piece
    place: Piece
    host: int
    label: int


@dataclass(frozen=True)
class Finding:
    """What was found of one class. `pieces` were confirmed, and `strong` also has their rivals."""

    label: int
    pieces: list[Piece]
    strong: list[Piece]
    carry: kq.Estimate
    baseline: kq.Estimate
    likeness: kq.Estimate


class Search:
    def __init__(self, model: kq.Model, pieces: Pieces, predicted: np.ndarray, seed: int) -> None:
        self.model, self.pieces, self.predicted, self.seed = model, pieces, predicted, seed
        self.order = fitting.shuffled(pieces.data.ids, seed)
        by_class = self.order[np.argsort(predicted[self.order], kind="stable")]
        self.halves = [self.order[np.isin(self.order, by_class[half::2])] for half in (0, 1)]

    def findings(self, boxes: np.ndarray) -> list[Finding]:
        """`boxes` has each sample's pieces. The class whose pieces carry most comes first."""
        groups: dict[Piece, list[Piece]] = {}
        entered: dict[int, list[Piece]] = {}
        for label in np.unique(self.predicted).tolist():
            if self._hosts(label, 0, 1) and self._hosts(label, 1, 1):
                samples = self.order[self.predicted[self.order] == label].tolist()
                own = dict.fromkeys(Piece(i, *map(tuple, box)) for i in samples for box in boxes[i].tolist())
                groups |= (distinct := self.pieces.distinct(list(own)))
                entered[label] = list(distinct)
        strong = self._strong(entered)
        chosen = {
            label: (groups[own[0]] if len(groups[own[0]]) > 1 else one_a_sample(own))[:CHOSEN]
            for label, own in strong.items()
        }
        found = [
            Finding(label, chosen[label], strong[label], *shares, self._likeness([groups[x] for x in strong[label]]))
            for label, shares in self._confirmed(chosen).items()
        ]
        return sorted(found, key=lambda one: (-one.carry.value, one.baseline.value))

    def _strong(self, entered: Mapping[int, list[Piece]]) -> dict[int, list[Piece]]:
        """The strong pieces of the most promising classes, the strongest first."""
        first = self._odds(entered, 0, FIRST_HOSTS)
        ranked = {label: sorted(own, key=lambda piece: -first[piece]) for label, own in entered.items()}
        labels = sorted(ranked, key=lambda label: -first[ranked[label][0]])[:MOST_CLASSES]
        finalists = {label: ranked[label][: min(FINALISTS, len(ranked[label]) // 3 + 1)] for label in labels}
        later = self._odds({label: own for label, own in finalists.items() if len(own) > 1}, FIRST_HOSTS, FINAL_HOSTS)
        hosts = {label: self._hosts(label, 0, FINAL_HOSTS) for label in labels}
        batches = self.pieces.data.batches(AT_ONCE, indices=sorted(set().union(*hosts.values())))
        own_scores = {
            i: x for batch in batches for i, x in zip(batch.indices, self.model.scores(batch.inputs), strict=True)
        }
        strong = {}
        for label, own in finalists.items():
            before = sum(_log_odds(own_scores[host], label) for host in hosts[label])
            rise = {piece: first[piece] + later.get(piece, 0) - before for piece in own}
            best, *others = sorted(own, key=lambda piece: -rise[piece])
            strong[label] = [best, *(piece for piece in others if rise[piece] >= self.pieces.STRONG * rise[best])]
        return strong

    def _odds(self, entered: Mapping[int, list[Piece]], start: int, stop: int) -> dict[Piece, float]:
        """The log odds of each piece's class, summed over some hosts. A class's pieces all get the same hosts."""
        trials = [
            Trial(piece, piece, host, label)
            for label, own in entered.items()
            for piece, host in itertools.product(own, self._hosts(label, 0, stop)[start:])
        ]
        totals: dict[Piece, float] = {}
        for trial, scores in self._run(trials):
            totals[trial.piece] = totals.get(trial.piece, 0) + _log_odds(scores, trial.label)
        return totals

    def _confirmed(self, chosen: Mapping[int, list[Piece]]) -> dict[int, tuple[kq.Estimate, kq.Estimate]]:
        """Carry and its baseline. The random piece goes to the same place, so it covers as much of the host."""
        hits: dict[tuple[int, bool], list[bool]] = {}
        rng = np.random.default_rng(self.seed)
        for start, stop in ((0, FEW_HOSTS), (FEW_HOSTS, MOST_HOSTS)):
            trials = [
                (Trial(piece, piece, host, label), Trial(self.pieces.elsewhere(piece, rng), piece, host, label))
                for label, own in chosen.items()
                if not start or any(hits[label, False])
                for piece, host in zip(itertools.cycle(own), self._hosts(label, 1, stop)[start:])
            ]
            taken = {trial: scores.argmax() == trial.label for trial, scores in self._run(itertools.chain(*trials))}
            for pair in trials:
                for is_random, trial in zip((False, True), pair, strict=True):
                    hits.setdefault((trial.label, is_random), []).append(taken[trial])
        shares = {key: kq.Estimate.of_share(sum(own), len(own)) for key, own in hits.items()}
        return {label: (shares[label, False], shares[label, True]) for label in chosen}

    def _likeness(self, strong: list[list[Piece]]) -> kq.Estimate:
        if len({piece.sample for group in strong for piece in group}) < 2:
            return kq.Estimate.undefined("only one sample has such a piece")
        return self.pieces.likeness(strong)

    def _hosts(self, label: int, half: int, count: int) -> list[int]:
        return self.halves[half][self.predicted[self.halves[half]] != label][:count].tolist()

    def _run(self, trials: Iterable[Trial]) -> Iterable[tuple[Trial, np.ndarray]]:
        by_shape: dict[tuple, list[Trial]] = {}
        for trial in trials:
            by_shape.setdefault(self.pieces.data.shapes[trial.host], []).append(trial)
        for alike in by_shape.values():
            for start in range(0, len(alike), AT_ONCE):
                chunk = alike[start : start + AT_ONCE]
                rows = [self.pieces.pasted(trial.piece, trial.place, trial.host) for trial in chunk]
                inputs = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
                yield from zip(chunk, self.model.scores(inputs), strict=True)


def _log_odds(scores: np.ndarray, label: int) -> float:
    return float(scores[label] - np.logaddexp.reduce(np.delete(scores, label)))
