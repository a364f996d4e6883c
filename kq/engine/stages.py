"""Takes one model through its metrics' stages: fit, then each batch, then whatever needs all the samples."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kq.data import Batch, Samples
from kq.engine import keys, subsets
from kq.engine.executors import Workers
from kq.engine.job import Job
from kq.engine.measurement import Measurement
from kq.engine.outcome import Columns, Outcome, by_layer, join, to_columns
from kq.engine.progress import Load
from kq.engine.work import Work
from kq.errors import Undeclared, listing
from kq.graph.network import MOST_ROWS
from kq.model import Model
from kq.model.compiler import with_room
from kq.plugin.context import Context
from kq.plugin.contract import Metric
from kq.plugin.result import PerSample
from kq.report.rows import grouped

log = logging.getLogger("kq")
AMPLE_VALUES, FEWEST_BATCHES = 2**16, 8
Code = Callable[[Metric], str]
Attempt = tuple[Any, Exception | None]


@dataclass(eq=False)
class Part:
    """One metric on one layer, or on the model as a whole."""

    measurement: Measurement
    scope: str
    key: str = ""  # for its samples' stored results
    final_key: str = ""  # for its stored outcome
    fitted: Any = None
    pieces: list[tuple[list[int], Columns]] = field(default_factory=list)
    outcome: Outcome | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.metric = self.measurement.metric

    @property
    def is_open(self) -> bool:
        return self.outcome is None and self.error is None

    def run(self, stage: str, **arguments: Any) -> Any:
        return self.metric.run(stage, self.measurement.keywords, **arguments)


@dataclass(frozen=True, eq=False)
class Assignment:
    """Some samples, for the parts that share their layer."""

    parts: list[Part]
    indices: list[int]

    @property
    def kind(self) -> str:
        return " ".join(part.metric.name for part in self.parts)


@dataclass(frozen=True)
class Batches:
    """Measures any of a job's batches. It holds all that they have in common, so little else travels with each."""

    model: Model
    data: Samples
    seed: int
    provider: str  # the caller's
    calls: list[tuple[Part, dict[str, Any]]]

    def __call__(self, context: Context, calls: list[int], indices: list[int], samples: Any) -> list[Attempt]:
        if (provider := self.model.device.provider) != self.provider:
            context.note(f"Batches ran on a worker's {provider}, and all else on {self.provider}.")
        batch = (self.data.holding(samples) if samples else self.data).batch(indices, seed=self.seed, context=context)

        def measure(part: Part, arguments: dict[str, Any]) -> Columns:
            result = part.run("measure", model=self.model, batch=batch, data=batch.data, context=context, **arguments)
            return to_columns(part.metric, by_layer(part.metric, "measure", part.scope, result), len(batch))

        return [attempt(measure, *self.calls[call]) for call in calls]


def measure(job: Job, measurements: list[Measurement], workers: Workers, work: Work, code: Code) -> list[Part]:
    """Every part of these measurements, each with its outcome or its error."""
    parts = [Part(one, scope) for one in measurements for scope in job.scopes(one.metric)]
    samples = keys.samples(job.data).tolist() if work else []
    kept = [x for x in measurements if work.keeps_inputs or not any(a.shows_inputs for a in x.metric.arrays.values())]
    codes = {one: code(one.metric) for one in kept if work and one.is_installed}
    for part in parts:
        if part.measurement in codes:
            _resume(part, codes[part.measurement], job, work, samples)
    if reused := sum(len(job.data) if p.outcome else sum(len(indices) for indices, _ in p.pieces) for p in parts):
        log.info(f"{job.name}: {reused / len(parts) / len(job.data):.0%} of the work was finished before")

    unfitted = [part for part in parts if part.is_open and "fit" in part.metric.stages]
    for part, result in _run_here("fit", job, unfitted, lambda part, arguments: part.run("fit", **arguments), workers):
        part.fitted, part.error = result

    for burst in _run_batches(job, [part for part in parts if part.is_open and part.metric.takes("batch")], workers):
        for assignment, results in burst:
            for part, (columns, error) in zip(assignment.parts, results, strict=True):
                part.error = part.error or error
                if not error:
                    part.pieces.append((assignment.indices, columns))
                    work.add_piece(part.key, [samples[i] for i in assignment.indices] if work else [], columns)
        work.commit()

    finish = partial(_finish, job)
    for part, result in _run_here("measure", job, [part for part in parts if part.is_open], finish, workers):
        part.outcome, part.error = result
        part.pieces, part.fitted = [], None
        if part.outcome:
            work.add_outcome(part.final_key, part.outcome)
            work.commit()
    return parts


def attempt(function: Callable[..., Any], *arguments: Any) -> Attempt:
    """One metric's failure must not cost the others their results."""
    try:
        return with_room(partial(function, *arguments)), None
    except Exception as error:
        return None, error


def _resume(part: Part, code: str, job: Job, work: Work, samples: list[int]) -> None:
    part.key, other = keys.digest([code, job.key(part.measurement, part.scope)]), job.reference or job
    if "fit" in part.metric.stages or not part.metric.takes("batch"):
        pair = (
            [other.name, keys.plain(other.model), other.layers, other.everything] if part.metric.is_pairwise else None
        )
        cuts = repr(job.cuts) * part.metric.takes("cuts")
        part.final_key = keys.digest([part.key, job.everything, job.share, pair, cuts])
        part.outcome = work.outcome(part.final_key)
    if part.outcome is None:
        part.pieces = work.pieces(part.key, samples)


def _run_here(
    stage: str, job: Job, parts: list[Part], function: Callable[[Part, dict[str, Any]], Any], workers: Workers
) -> Iterator[tuple[Part, Attempt]]:
    """A stage that needs the whole data set runs where that is."""

    def run(title: str, call: Callable[..., Any], parts: list[Part]) -> Iterator[tuple[Part, Attempt]]:
        def attempted(context: Context, part: Part) -> Attempt:
            whole = {"model": job.model, "data": job.data, "features": job.features, "fitted": part.fitted}
            return attempt(call, part, job.arguments(part.metric, part.scope) | whole | {"context": context})

        loads = {part: Load(part.metric.name, part.scope, 1) for part in parts}
        bursts = Workers(workers.note).run(f"{job.name}, {title}", attempted, job.model.device, loads, lambda x: (x,))
        return (finished for burst in bursts for finished in burst)

    readers = [part for part in parts if part.scope and part.metric.takes("features", stage)]
    if len(readers) > 1:  # else they would each hold a core while they wait for the one that gathers the features
        list(run("features", lambda part, _: job.features.pooled(part.scope), readers[:1]))
    yield from run("fitting" if stage == "fit" else "whole data set", function, parts)


def _run_batches(job: Job, parts: list[Part], workers: Workers) -> Iterator[list[tuple[Assignment, list[Attempt]]]]:
    loads = {
        x: Load(x.kind, x.parts[0].scope, _cost(job, x.parts[0].scope) * len(x.indices)) for x in _assign(job, parts)
    }
    if not loads:
        return
    calls = [(Part(p.measurement, p.scope), job.arguments(p.metric, p.scope) | {"fitted": p.fitted}) for p in parts]
    places = {part: place for place, part in enumerate(parts)}
    data = job.data.outline() if workers.are_remote else job.data

    def arguments(assignment: Assignment) -> tuple[Any, ...] | None:
        assignment.parts[:] = [part for part in assignment.parts if part.is_open]
        if not assignment.parts:
            return None
        samples = job.data.read(assignment.indices) if workers.are_remote else None
        return [places[part] for part in assignment.parts], assignment.indices, samples

    batches = Batches(job.model, data, job.seed, job.model.device.provider, calls)
    yield from workers.run(job.name, batches, job.model.device, loads, arguments)


def _cost(job: Job, scope: str) -> float:
    """A deeper layer takes longer to reach."""
    return job.model.layer(scope or job.model.output).depth + 0.05


def _assign(job: Job, parts: list[Part]) -> list[Assignment]:
    """One layer after another, so that few graphs are compiled at a time. Metrics on one layer share its batches.

    The deepest goes first, so that the workers finish together on short batches. One of each kind goes before all
    others, so that the time left is known early.
    """
    model, data, assignments = job.model, job.data, []
    sizes: dict[tuple, tuple[int, int]] = {}  # by shape
    by_scope = grouped(parts, lambda part: part.scope)
    for scope in sorted(by_scope, key=lambda scope: (-_cost(job, scope), scope)):
        for together, waiting in _waiting(by_scope[scope], len(data)):
            for alike in data.groups(len(data), waiting):
                if (shape := data.shapes[alike[0]]) not in sizes:
                    sizes[shape] = _batch_sizes(model, data.batch(alike[:1]), len(alike))
                groups = [group for part in together for group in part.measurement.groups.values()]
                usual, ample = sizes[shape]
                size = min((group.batch_size(model, data, usual) for group in groups), default=ample)
                assignments += [Assignment(list(together), alike[n : n + size]) for n in range(0, len(alike), size)]
    scouts = {one.kind: one for one in reversed(assignments)}
    return list(dict.fromkeys([*reversed(scouts.values()), *assignments]))


def _batch_sizes(model: Model, sample: Batch, count: int) -> tuple[int, int]:
    """The rows of one pass, and those worth handing out. Passes over a table's rows take less time than that does."""
    usual = model.batch_size(sample.inputs)
    passes = min(AMPLE_VALUES // sample.main.size, count // FEWEST_BATCHES) // usual if usual == MOST_ROWS else 1
    return usual, usual * max(1, passes)


def _waiting(parts: list[Part], count: int) -> Iterator[tuple[list[Part], np.ndarray]]:
    """The samples that are still to do, in groups that the same parts wait for."""
    waits = np.ones((len(parts), count), bool)
    for own, part in zip(waits, parts, strict=True):
        own[[i for indices, _ in part.pieces for i in indices]] = False
    while (left := waits.any(axis=0)).any():
        pattern = waits[:, left.argmax()]
        alike = (waits == pattern[:, None]).all(axis=0)
        yield list(itertools.compress(parts, pattern)), np.flatnonzero(alike)
        waits[:, alike] = False


def _finish(job: Job, part: Part, arguments: dict[str, Any]) -> Outcome:
    metric, other, cuts = part.metric, job.reference or job, job.cuts
    if metric.takes("batch"):
        results = join(part.pieces, len(arguments["data"]))
    else:
        pair = {"other": other.model, "other_data": other.data, "other_features": other.features, "cuts": cuts}
        result = part.run("measure", **arguments, **pair, other_layers=other.layers_for(metric))
        results = by_layer(metric, "measure", part.scope, result)
    per_sample = {name for named in results.values() for name in named}
    per_sample |= {*metric.quantities, *(name for name, array in metric.arrays.items() if array.map)}
    if "summary" in metric.stages:
        values: Any = {
            layer: {name: x.values if isinstance(x, PerSample) else x for name, x in named.items()}
            for layer, named in results.items()
        }
        summary = part.run("summary", **arguments, values=values.get(part.scope, values))
        for layer, named in by_layer(metric, "summary", part.scope, summary).items():
            results[layer] = results.get(layer, {}) | named
    returned = {name for named in results.values() for name in named}
    if results and returned.isdisjoint([*metric.quantities, *metric.arrays]):
        raise Undeclared(
            f"{metric.name} returned {listing(returned) or 'nothing'}, but declares {listing(metric.quantities)}."
        )
    outcome = Outcome()
    outcome.add(metric, results, other.name)
    return subsets.widened(outcome, *job.share, apart=returned - per_sample) if job.share else outcome
