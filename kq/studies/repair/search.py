"""Finds few quantisers whose removal mends the model, by really removing them."""

import bisect
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from kq.graph.hybrid import Hybrid, Quantiser
from kq.studies.repair.trials import Bench, Trial, runner

log = logging.getLogger("kq")
T = TypeVar("T")
SECOND_THOUGHTS = 12  # trials that may go into sparing some of those that the ranking chose


class Chooser:
    """A repair removes at most half of the quantisers, and leaves some operator quantised."""

    def __init__(self, hybrid: Hybrid, bench: Bench, suspects: list[Quantiser], indices: list[int]) -> None:
        self._hybrid, self._bench = hybrid, bench
        operators = {name for name, part in hybrid.parts.items() if part.is_quantised}
        allowed = range(1, max(1, len(suspects) // 2) + 1)
        most = max((n for n in allowed if not operators or operators - parts_of(suspects[:n])), default=0)
        self._suspects = suspects[:most]
        self._latest = dict.fromkeys(indices, 0.0)  # each sample's severity when it was last tried
        self._trials: dict[frozenset[str], Trial] = {}

    def choose(self, aim: float) -> list[Quantiser] | None:
        """Few that bring the severity below `aim`. Trials are kept, so a later call must aim no higher."""
        return fewest(self._suspects, lambda chosen: self._mends(chosen, aim)) if self._suspects else None

    def severity(self, chosen: list[Quantiser]) -> float:
        return float(self._trials[parts_of(chosen)].severity.mean())

    def _mends(self, chosen: Sequence[Quantiser], aim: float) -> bool:
        if (parts := parts_of(chosen)) not in self._trials:
            hardest = sorted(self._latest, key=lambda i: -self._latest[i])  # these end a hopeless trial soonest
            self._trials[parts] = trial = self._bench.trial(runner(self._hybrid.program(parts)), hardest, give_up=aim)
            self._latest.update(zip(hardest, trial.severity, strict=False))
            outcome = "mended" if trial.is_healthy(aim) else "not yet"
            log.info(f"With {len(chosen)} of {len(self._hybrid.quantisers)} quantisers undone: {outcome}")
        return self._trials[parts].is_healthy(aim)


def parts_of(quantisers: Sequence[Quantiser]) -> frozenset[str]:
    return frozenset(name for quantiser in quantisers for name in quantiser.parts)


def fewest(suspects: Sequence[T], mends: Callable[[Sequence[T]], bool]) -> list[T] | None:
    """The shortest start of `suspects` that mends, without those that it turns out not to need. None if none does."""
    failed, count = 0, 1
    while not mends(suspects[:count]):
        if count >= len(suspects):
            return None
        failed, count = count, min(2 * count, len(suspects))
    count = bisect.bisect_left(range(count), True, failed + 1, key=lambda n: mends(suspects[:n]))
    chosen, size = list(suspects[:count]), -(-count // SECOND_THOUGHTS)
    for end in range(count - 1, 0, -size):
        if mends(fewer := chosen[: max(0, end - size)] + chosen[end:]):
            chosen = fewer
    return chosen
