"""Runs one job after another, and gathers their outcomes into a report."""

import functools
import logging
import platform
import time
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

import kq
from kq import runtime
from kq.data import Samples
from kq.engine import keys, stages, subsets
from kq.engine.executors import Workers
from kq.engine.job import Job
from kq.engine.measurement import Measurement
from kq.engine.outcome import Outcome, by_layer
from kq.engine.stages import Part
from kq.engine.work import Work
from kq.errors import Error, listing, printable
from kq.plugin.context import Context
from kq.plugin.verdict import Verdict
from kq.report import MetricInfo, ModelInfo, Preview, Report
from kq.report.privacy import withhold
from kq.report.rows import grouped
from kq.report.tables import counted

log = logging.getLogger("kq")
PREVIEWS = 48
NAME_IT = "A metric that you name gets them all."


@dataclass(frozen=True)
class Finished:
    """What remains of one part of a job. It refers to no model, unless through an error's traceback."""

    model: str
    metric: str
    outcome: Outcome
    error: Exception | None


class Run:
    """`out` keeps finished work. Of the jobs, only the first and the latest stay in memory."""

    def __init__(self, out: Path | None, executor: Any, keep_inputs: bool) -> None:
        self._out, self._workers, self._keep_inputs = out, Workers(self.note, executor), keep_inputs
        self.latest: Job | None = None
        self.models: dict[str, ModelInfo] = {}
        self._finished: list[Finished] = []
        self._options: dict[str, dict[str, Any]] = {}  # by model, then by metric
        self._previews: list[Preview] = []
        self._notes: dict[str, None] = {}
        self._seconds = 0.0
        self._code = functools.cache(keys.code)  # which reads every source file

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes[text] = None
            log.warning(printable(text))

    def add(self, job: Job) -> None:
        """Pairwise metrics set the job against the reference, so the reference's own wait for the report."""
        if self.latest:
            self.latest.release()
            self.latest.model.compiler.collect()
        self._notes |= dict.fromkeys(job.model.compiler.notes)  # they were logged at loading
        for note in (*job.data.notes, *job.context.notes):
            self.note(note)
        for name, why in job.left_out.items():
            if job.reference:  # the report has the metric, and its readers will miss this model
                self.note(f"{name} is left out for {job.name}: {why}")
            else:
                log.info(printable(f"{name} is left out: {why}"))
        self._finished += self._measure(job, [x for x in job.measurements if job.reference or not x.metric.is_pairwise])
        model, methods = job.model, ", ".join(sorted(job.context.gradient_methods))
        facts = model.device.provider, model.compiler.network.digest, model.signature.card.framework, methods
        self.models[job.name] = ModelInfo(list(map(job.shown, job.layers)), *facts)
        self._options[job.name] = {one.metric.name: _recorded(one) for one in job.measurements}
        has_maps = any(array.map for one in job.measurements for array in one.metric.arrays.values())
        if has_maps and self._keep_inputs and not job.reference:
            is_partial = any(one.subset for one in job.measurements)
            shown = (subsets.in_turn(job.data, job.seed) if is_partial else np.arange(len(job.data)))[:PREVIEWS]
            self._previews = model.device.map(lambda i: _preview(job.data, i), shown.tolist())
        self.latest = job

    def report(self) -> Report:
        """All that is finished, with what sees all the models. A lone model is its own reference."""
        if not (job := self.latest):
            raise Error("The study has no model yet. Add one first.")
        with_itself = [x for x in job.measurements if x.metric.is_pairwise and not (job.reference or x.is_default)]
        finished = self._finished + self._measure(job, with_itself)
        if all(one.error for one in finished):
            raise next((one.error for one in finished if one.error), None) or job.nothing_applies()
        if across := [one for one in job.measurements if "across" in one.metric.stages]:
            so_far = self._assemble(job, finished)
            parts = (Part(one, scope) for one in across for scope in job.scopes(one.metric, "across"))
            finished += [_finished(job, self._across(part, job, so_far)) for part in parts]
        return self._assemble(job, finished)

    def verdicts(self, report: Report) -> list[Verdict]:
        """What the metrics conclude, the most serious first. One that failed concludes nothing."""
        found = []
        for one in (self.latest.reference or self.latest).measurements if self.latest else ():
            if (name := one.metric.name) in report.metrics and name not in report.provenance["failures"]:
                said, error = stages.attempt(
                    lambda x: list(x.metric.run("verdicts", x.keywords, report=report) or ()), one
                )
                found += [replace(verdict, metric=name) for verdict in said or ()]
                if error:
                    log.debug("", exc_info=error)
                    found.append(Verdict(f"{name} reached no verdict.", _explained(error), level="doubt", metric=name))
        return sorted(found, key=lambda verdict: verdict.rank)

    def _measure(self, job: Job, measurements: list[Measurement]) -> list[Finished]:
        """Those with the same samples run together, and so share their work."""
        started, finished = time.monotonic(), []
        for together in grouped(measurements, lambda one: repr(one.subset)).values():
            subset, metrics = together[0].subset, [one.metric for one in together]
            own, names = job.only(subset) if subset else job, ", ".join(metric.name for metric in metrics)
            log.info(f"{job.name}: {names} on {counted(len(own.data), 'sample')}")
            if subset:
                self.note(f"To save time, {names} got {len(subset)} of the {len(job.data):,} samples. {NAME_IT}")
            with closing(Work(self._out, keeps_inputs=self._keep_inputs)) as work:
                parts = stages.measure(own, together, self._workers, work, self._code)
            finished += [_finished(job, part) for part in parts]
        self._seconds += time.monotonic() - started
        return finished

    def _across(self, part: Part, job: Job, report: Report) -> Part:
        """Its results stand under the latest model."""

        def run() -> Outcome:
            arguments = job.arguments(part.metric, job.shown(part.scope)) | {"layers": self.models[job.name].layers}
            result = part.run("across", model=job.model, data=job.data, report=report, context=context, **arguments)
            (outcome := Outcome()).add(part.metric, by_layer(part.metric, "across", part.scope, result))
            return outcome

        context = Context()
        part.outcome, part.error = stages.attempt(run)
        for note in context.notes:
            self.note(note)
        return part

    def _assemble(self, job: Job, finished: list[Finished]) -> Report:
        measurements = (job.reference or job).measurements
        names = [one.metric.name for one in measurements]
        finished = sorted(finished, key=lambda one: (list(self.models).index(one.model), names.index(one.metric)))
        failures: dict[tuple[str, str], dict[str, None]] = {}
        for one in finished:
            if one.error:
                failures.setdefault((one.metric, _explained(one.error)), {})[one.model] = None
        for (metric, cause), models in failures.items():
            self.note(f"{metric} failed{f' for {listing(models)}' if len(self.models) > 1 else ''}: {cause}")
        rows = [{"model": one.model, "metric": one.metric, **row} for one in finished for row in one.outcome.rows]
        report = Report(
            rows,
            {(one.model, one.metric, *key): array for one in finished for key, array in one.outcome.arrays.items()},
            metrics={
                x.metric.name: replace(MetricInfo.of(x.metric, self._merged(x.metric.name)), subset=x.subset)
                for x in measurements
                if job.reference or not (x.is_default and x.metric.is_pairwise)
            },
            models=self.models,
            ids=job.data.ids,
            previews=self._previews,
            provenance={
                "seed": job.seed,
                "data": (job.reference or job).everything,
                "samples": len(job.data),
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "seconds": round(self._seconds, 2),
                "versions": {"kq": kq.__version__, "onnxruntime": runtime.VERSION, "python": platform.python_version()},
                "failures": list(dict.fromkeys(metric for metric, _ in failures)),
            },
            notes=self._notes,
            pictures={
                (one.model, one.metric, key): png for one in finished for key, png in one.outcome.pictures.items()
            },
        )
        withhold(report, keep_inputs=self._keep_inputs)
        return report

    def _merged(self, metric: str) -> dict[str, Any]:
        """An option that the models resolved differently has a value for each."""
        each = {model: options[metric] for model, options in self._options.items() if metric in options}
        by_model = {name: {model: own[name] for model, own in each.items()} for name in next(iter(each.values()))}
        return {
            name: x if len(set(map(repr, x.values()))) > 1 else next(iter(x.values())) for name, x in by_model.items()
        }


def _finished(job: Job, part: Part) -> Finished:
    if part.error:
        log.debug("", exc_info=part.error)
    outcome = part.outcome or Outcome.failed(part.metric, [part.scope], f"failed: {_explained(part.error)}")
    outcome.rows = [row | {"layer": job.shown(row["layer"])} for row in outcome.rows]
    outcome.arrays = {(job.shown(layer), name): array for (layer, name), array in outcome.arrays.items()}
    return Finished(job.name, part.metric.name, outcome, part.error)


def _recorded(measurement: Measurement) -> dict[str, Any]:
    """An option that maps are drawn against is kept in full, however long."""
    whole = {array.relative_to for array in measurement.metric.arrays.values()}
    return {name: np.asarray(x).tolist() if name in whole else keys.plain(x) for name, x in measurement.options.items()}


def _explained(error: Exception | None) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _preview(data: Samples, i: int) -> Preview:
    masks = data.batch([i]).masks if "masks" in data.has else None
    mask = None if masks is None else masks[0]
    if sound := data.sound(i):
        return Preview(i, sound[0], None, None, data.label_name(i), *sound[1:])
    return Preview(i, data.picture(i), mask, data.words(i) or data.cells(i), data.label_name(i)).shrunk()
