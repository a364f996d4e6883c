"""Tells the user how far a run has come and how long it will take: in log lines, and as a bar on a terminal.

The time left is kq's own estimate. Rich's needs finished work of even cost, and a first batch can take minutes.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich import progress
from rich.console import Console

from kq.errors import printable

log = logging.getLogger("kq")
TICK_SECONDS, FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 0.5, 2.0, 30.0
WORTH_STATING_SECONDS = 10.0


@dataclass(frozen=True)
class Load:
    """What a call is expected to cost. Costs compare only within one kind of work."""

    kind: str
    layer: str
    cost: float


class Forecast:
    """The time left, from the calls so far. A layer that has none yet goes by the others of its kind."""

    def __init__(self, loads: Iterable[Load]) -> None:
        self.slots, self._waiting = 1, 0
        self._planned: dict[tuple[str, str], float] = defaultdict(float)
        for load in loads:
            self._planned[load.kind, load.layer] += load.cost
            self._waiting += 1
        self._cost: dict[object, float] = defaultdict(float)  # of the finished calls, by kind and by kind and layer
        self._seconds: dict[object, float] = defaultdict(float)
        self._busy = self._longest = 0.0
        self._guesses: dict[object, float] = {}  # seconds for a cost of 1, by the word of a call that still runs

    def guess(self, load: Load, seconds: float) -> None:
        self._guesses[load.kind] = self._guesses[load.kind, load.layer] = seconds / load.cost

    def add(self, load: Load, seconds: float) -> None:
        for key in (load.kind, (load.kind, load.layer)):
            self._seconds[key] += seconds
            self._cost[key] += load.cost
        self._waiting, self._busy, self._longest = self._waiting - 1, self._busy + seconds, max(self._longest, seconds)

    @property
    def is_complete(self) -> bool:
        """Whether every kind of work has been timed."""
        return all(self._rate(kind) for kind, _ in self._planned)

    def left(self, elapsed: float) -> float:
        """Seconds, for the kinds that have been timed."""
        total = sum(cost * (self._rate(key) or self._rate(key[0])) for key, cost in self._planned.items())
        # Running calls are part done. Workers that often wait have spent less than the clock says, and go on so.
        spent = min(self.slots * elapsed, self._busy + min(self.slots, self._waiting) * (self._longest or elapsed))
        return spent and max(0.0, total - spent) * elapsed / spent

    def _rate(self, key: object) -> float:
        return self._seconds[key] / self._cost[key] if self._cost[key] else self._guesses.get(key, 0.0)


@contextmanager
def shown(title: str, forecast: Forecast) -> Iterator[None]:
    """A thread of its own keeps the user informed, however long a call takes."""
    console, over, title = Console(stderr=True), threading.Event(), printable(title)
    columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
    has_screen = console.is_terminal or console.is_jupyter
    bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not has_screen)

    def keep_ticking() -> None:
        start, task, next_line, stated = time.monotonic(), bar.add_task(title), FIRST_LINE_SECONDS, 0.0
        while not over.wait(TICK_SECONDS):
            left = forecast.left(elapsed := time.monotonic() - start)
            ahead = f", {'about' if forecast.is_complete else 'over'} {timedelta(seconds=round(left))} to go"
            status = f"{title}: {timedelta(seconds=round(elapsed))} so far{ahead * (left >= 1)}"
            bar.update(task, description=status, completed=elapsed, total=elapsed + left if left else None)
            is_news = left > WORTH_STATING_SECONDS and not stated / 2 < elapsed + left < 2 * stated
            if (is_news and elapsed >= FIRST_LINE_SECONDS) or (not has_screen and elapsed >= next_line):
                log.info(status)
                stated, next_line = elapsed + left, elapsed + min(max(elapsed / 2, 5), LONGEST_SILENCE_SECONDS)

    with bar:
        (ticker := threading.Thread(target=keep_ticking, name="kq-progress", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            ticker.join()
