"""A run that grows by one model at a time."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from kq import engine
from kq.data import Dataset, Samples
from kq.errors import Error, listing
from kq.model import Loader, Model
from kq.plugin.context import Context
from kq.plugin.cut import Cut
from kq.report import Report, check_folder
from kq.report.privacy import without_folders
from kq.signature import Inputs, Signature
from kq.studies import pairing
from kq.studies.cuts import cuts_between
from kq.studies.differences import add_differences
from kq.studies.pairing import Layers, Pairs

Folder = str | os.PathLike[str]
SAME_VIEW = 0.98  # the correlation of two thumbnails that show the same part of a picture


class Subject(NamedTuple):
    """A model with its name and its data."""

    name: str
    model: Model
    data: Samples

    def probe(self) -> Inputs:
        """The sample on which two models' layers are paired."""
        return self.data.batch([0]).inputs


class Study:
    """Measures each model that is added, on the same samples and noise. The first is the reference for the others.

    `metrics` is a name, a list, or `{name: options}`. `layers` takes names or globs, or a dict of those by model. With
    `out`, the report is saved there, and an interrupted run resumes. `differences=False` leaves out the rows that
    compare models, and `keep_inputs=False` the copies of the inputs.
    """

    def __init__(
        self,
        data: Any,
        metrics: engine.Metrics = None,
        *,
        layers: Layers | Mapping[str, Layers] = None,
        seed: int = 0,
        out: Folder | None = None,
        executor: Any = None,
        keep_inputs: bool = True,
        differences: bool = True,
    ) -> None:
        if not isinstance(seed, int | np.integer):
            raise Error(f"The seed must be a whole number, not {seed!r}.")
        self._measurements, self._out = engine.measurements(metrics), None if out is None else Path(out)
        if out is not None:
            check_folder(out)
        self.metrics = {one.metric.name: one.metric for one in self._measurements}
        self.partners: dict[str, Pairs] = {}  # for each model, its layers with their partners in the reference
        self._data, self._layers, self._seed, self._differences = as_dataset(data), layers, int(seed), differences
        self._loader, self._run = Loader(), engine.Run(self._out, executor, keep_inputs)
        self._prepared: tuple[Dataset, Signature, Samples] | None = None
        self._samples: dict[str, Samples] = {}
        self._report: Report | None = None

    def add(self, name: str, model: Any, example: Any = None) -> Self:
        """Measure one more model: anything that `kq.load` takes. A live model is exported only the first time."""
        self.run(self.plan(str(name), self._loader.load(model, example), after=self._run.latest))
        return self

    def report(self) -> Report:
        """The results so far."""
        if self._report is None:
            report = self.gather()
            if self._out:
                report.save(self._out)
            self._report = report
        return self._report

    def plan(self, name: str, model: Model, after: engine.Job | None, data: Dataset | None = None) -> engine.Job:
        """The first half of `add`: every check, and no long work."""
        if name in self.partners:
            raise Error(f"The study has a model named {name!r} already. Give each a name of its own.")
        samples, context = self._prepare(data or self._data, model), Context()
        reference = after and (after.reference or after)
        if reference:
            _check_samples(name, samples, reference.data, context)
        own = Subject(name, model, samples)
        first = Subject(reference.name, reference.model, reference.data) if reference else own
        partners = self._pairs(own, first, context)
        takes_cuts = any(metric.takes("cuts") for metric in self.metrics.values())
        is_sequential = any(metric.is_sequential for metric in self.metrics.values())
        return engine.Job(
            *(name, model, samples, partners, self._measurements, self._seed, context, reference),
            previous=after.model if after and is_sequential else None,
            is_checkpoint=is_sequential or not self._differences,
            cuts=self._cuts(own, first, partners) if takes_cuts else [],
        )

    def run(self, job: engine.Job) -> None:
        """The second half of `add`."""
        self._run.add(job)
        partners = {cut.layer: cut.partner for cut in job.cuts} | job.partners
        self.partners[job.name] = {job.shown(layer): partner for layer, partner in partners.items()}
        self._samples[job.name], self._report = job.data, None

    def gather(self) -> Report:
        """A new report, which is not saved."""
        report, (reference, *others) = self._run.report(), self._samples
        for name in others if self._differences else ():
            add_differences(report, name, self.partners[name], self._samples[name], self._samples[reference])
        report.verdicts = without_folders(self._run.verdicts(report))
        return report

    def _asked(self, first: Subject) -> Mapping[str, Layers]:
        """The layers that the user named, by model. Those that name no model are the reference's."""
        return self._layers if isinstance(self._layers, Mapping) else {first.name: self._layers}

    def _pairs(self, own: Subject, first: Subject, context: Context) -> Pairs:
        asked = self._asked(first)
        chosen = pairing.as_listed(first.model, asked.get(first.name))
        if own is first:
            return {layer: layer for layer in own.model.select(chosen)}
        if own.name in asked:
            all_pairs = all(metric.is_pairwise for metric in self.metrics.values())
            return pairing.listed(own.model, first.model, asked[own.name], chosen, all_pairs=all_pairs)
        return pairing.matched(own.name, own.model, first.model, chosen, (own.probe(), first.probe()), context)

    def _cuts(self, own: Subject, first: Subject, partners: Pairs) -> list[Cut]:
        asked = self._asked(first)
        chosen = None if asked.get(first.name) is None else pairing.as_listed(first.model, asked[first.name])
        users_pairs = partners if own is not first and own.name in asked else {}
        return cuts_between(own.model, first.model, chosen, users_pairs, (own.probe(), first.probe()))

    def _prepare(self, data: Dataset, model: Model) -> Samples:
        """Checkpoints take the same inputs, so the data is surveyed once for them all."""
        signature = replace(model.signature, card=replace(model.signature.card, name=""))
        if self._prepared is None or self._prepared[0] is not data or self._prepared[1] != signature:
            self._prepared = data, signature, data.prepare(model.signature, model.device.threads)
        return self._prepared[2]


def as_dataset(data: Any) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if isinstance(data, Model):
        raise Error("The data is a model. The model comes first, and the data second.")
    return Dataset.read(data) if isinstance(data, str | os.PathLike) else Dataset(data)


def _check_samples(name: str, own: Samples, reference: Samples, context: Context) -> None:
    if own.ids != reference.ids:
        odd = sorted(set(own.ids) ^ set(reference.ids))
        cause = f"only one of the two has {listing(odd, most=3)}" if odd else "their order differs"
        raise Error(f"Its samples are not the reference's: {cause}. Give the same samples under the same ids.")
    for i in range(0 if own is reference else min(len(own), 4)):
        a, b = own.picture(i), reference.picture(i)
        if a is not None and b is not None and _likeness(a, b) < SAME_VIEW:
            context.note(
                f"{name} sees another view or crop of the pictures than the reference does. That lowers the agreement "
                "of their maps, which are all drawn over the reference's view."
            )


def _likeness(*pictures: np.ndarray) -> float:
    a, b = (np.asarray(Image.fromarray(x).convert("F").resize((8, 8), Image.Resampling.BOX)).ravel() for x in pictures)
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 1.0
