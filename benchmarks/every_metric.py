"""Every metric on few samples and on many, through the library and the command, beside its baseline.

`python -m benchmarks.every_metric NAME...` races only some. Each cell has the small run and then the large one.
Cold loads the model and compiles its graphs, and warm has both done. The command starts Python and saves the report.
The baseline is warm, and so is the speed-up. Both sides read arrays, so neither is timed on decoding pictures.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import kq
from benchmarks.harness import command, race, timed
from benchmarks.jobs import JOBS, Job
from benchmarks.jobs.subjects import SCRATCH
from kq.plugin import hooks

TIMED_ELSEWHERE = {"sid", "knowledge_points", "word_information", "learning", "bottleneck", "harm", "shortcuts"}
SECONDS_A_SIDE = 2  # a quick job gets more turns
HEADER = (
    "| Metric | Model | Samples | Cold, s | Warm, s | Command, s | Peak, GB | Baseline, s | Against | Speed-up "
    "| kq's answer, and the baseline's |\n" + "|---" * 11 + "|"
)


class Run(NamedTuple):
    cold: float
    warm: float
    command: float
    peak: float
    baseline: float
    answers: str


def compared(name: str, job: Job, report: kq.Report, theirs: Any) -> str:
    """Answers further apart than the tolerance are in bold. That is relative for sizes above 1, and absolute below."""
    rows = report.table[(report.table.quantity == job.answer) & (report.table["item"] == "")]
    ours = rows.value.mean() if len(rows) else report.array(name, job.answer)
    if job.score:
        ours, theirs = job.score(ours), job.score(theirs)
    gap = np.linalg.norm(np.nan_to_num(ours) - np.nan_to_num(theirs)) / max(np.linalg.norm(np.nan_to_num(theirs)), 1)
    shown = f"differs by {gap:.0e}" if np.ndim(ours) else f"{ours:.3f}, {theirs:.3f}"
    return shown if job.tolerance is None or gap <= job.tolerance else f"**{shown}**"


def one_size(name: str, count: int) -> Run:
    job, baseline = JOBS[name]
    subject, needs = job.subject().first(count), hooks.find_metrics([name])[name][1].needs
    files = {kind: SCRATCH / f"{kind}.npy" for kind in subject.annotations if kind in ("labels", *needs)}
    np.save(inputs := SCRATCH / "inputs.npy", subject.x.numpy())
    for kind, path in files.items():
        np.save(path, subject.annotations[kind].numpy())

    def ours(model: kq.Model) -> kq.Report:
        data = kq.Dataset(subject.x.numpy(), **{kind: subject.annotations[kind].numpy() for kind in files})
        return kq.measure(model, data, {name: job.options}, layers=job.layers or None)

    torch.manual_seed(0)
    cold, (model, report) = timed(lambda: (model := kq.load(subject.model), ours(model)))
    rounds, answers = int(np.clip(SECONDS_A_SIDE / cold, 1, 7)), []
    warm, theirs = race(lambda: ours(model), lambda: answers.append(baseline(subject)), rounds=rounds)
    seconds, peak = command(
        *("measure", subject.model, inputs, "-m", name, "-o", SCRATCH / f"{name} {count}"),
        *(f"--{kind}={path}" for kind, path in files.items()),
        *(f"--layers={layer}" for layer in job.layers),
        *(f"--set={name}.{option}={value}" for option, value in job.options.items()),
    )
    return Run(cold, warm, seconds, peak, theirs, compared(name, job, report, answers[0]))


def row(name: str) -> str:
    """A speed-up below 1 is in bold."""
    job = JOBS[name][0]
    runs = [one_size(name, count) for count in job.sizes]
    *figures, answers = zip(*runs, strict=True)
    ratios = [run.baseline / run.warm for run in runs]
    pairs = [
        [f"{count:,}" for count in job.sizes],
        *([f"{x:.3f}" if x < 0.1 else f"{x:.2f}" for x in pair] for pair in figures),
        [job.against],
        [f"{x:.2f}" if x >= 1 else f"**{x:.2f}**" for x in ratios],
    ]
    cells = [f"`{name}`", job.subject().name, *map(" / ".join, pairs), f"`{job.answer}` {' / '.join(answers)}"]
    return f"| {' | '.join(cells)} |"


def run(names: Iterable[str] = JOBS) -> Iterator[str]:
    if missing := {*hooks.metrics(), *names} - TIMED_ELSEWHERE.difference(names) - set(JOBS):
        raise SystemExit(f"benchmarks/jobs has no job for {', '.join(sorted(missing))}.")
    return map(row, names)


if __name__ == "__main__":
    print(HEADER)
    for line in run(sys.argv[1:] or JOBS):
        print(line, flush=True)
