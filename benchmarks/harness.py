"""What every benchmark shares. A benchmark is a module whose `run()` yields rows."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import kq

RESNET18 = "hf:microsoft/resnet-18"
LAST_STAGE = "resnet.encoder.stages.3"
THREADS = len(os.sched_getaffinity(0))
T = TypeVar("T")
# A child's peak memory starts at its parent's, so the command gets a small parent.
_WATCH = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Row:
    """kq and a baseline on the same job, in seconds. `target` is the speed-up that kq aims for."""

    job: str
    kq: float
    baseline: float | None = None
    against: str = ""
    target: float | None = None
    note: str = ""

    HEADER = "| Job | kq | Baseline | Speed-up | Target | Note |\n|---|---|---|---|---|---|"

    def __str__(self) -> str:
        baseline, ratio = "", ""
        if self.baseline is not None:
            baseline, ratio = f"{_duration(self.baseline)}, {self.against}", f"{self.baseline / self.kq:.2f}"
        return f"| {self.job} | {_duration(self.kq)} | {baseline} | {ratio} | {self.target or ''} | {self.note} |"


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def assets() -> Path:
    if "KQ_ASSETS" not in os.environ:
        raise SystemExit("Skipped: KQ_ASSETS is not set.")
    return Path(os.environ["KQ_ASSETS"])


def pets(limit: int | None = None) -> kq.Dataset:
    folder = assets() / "data/pets"
    return kq.Dataset.read(folder / "images", masks=folder / "masks", preprocess="imagenet", limit=limit)


def timed(function: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def command(*arguments: object) -> tuple[float, float]:
    """A kq command's time, and its peak memory in GB."""
    watched = [sys.executable, "-c", _WATCH, sys.executable, "-m", "kq", *map(str, arguments)]
    done = subprocess.run(watched, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    seconds, kilobytes = map(float, done.stdout.split())
    return seconds, kilobytes / 2**20


def race(*functions: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each function's median time after a warm-up. They take turns, so that a drifting machine favours none."""

    def turn(function: Callable[[], object]) -> float:
        """A short call is timed on its repeat, when its own threads are awake and its rival's have stopped spinning."""
        seconds = timed(function)[0]
        return timed(function)[0] if seconds < 1 else seconds

    times = [[turn(function) for function in functions] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]
