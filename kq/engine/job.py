"""One model's share of a run, checked in full before any long work."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kq.data import Samples
from kq.engine import keys, needs, subsets
from kq.engine.features import Features
from kq.engine.measurement import Measurement
from kq.errors import Error, listing
from kq.model import Model, rebuilt, tasks
from kq.plugin.context import Context
from kq.plugin.contract import Metric
from kq.plugin.cut import Cut


@dataclasses.dataclass(eq=False)
class Job:
    """A model, its data and layers, and the measurements with every option resolved for them."""

    name: str
    model: Model
    data: Samples
    partners: dict[str, str]  # its layers in depth order, each with its partner in the reference
    measurements: list[Measurement]
    seed: int
    context: Context
    reference: "Job | None" = None  # the run's first job, unless this is it
    previous: Model | None = None  # the model before this one, if a metric takes it
    is_checkpoint: bool = False  # of the reference's network, so its layers are reported under their partners' names
    cuts: Sequence[Cut] = ()  # where the reference can take over, if a metric takes that
    share: tuple[list[int], int] | None = None  # if it has only some of the samples: which, and of how many

    def __post_init__(self) -> None:
        self.model, self.layers = self.model.given(self.data), list(self.partners)
        self.left_out: dict[str, Error] = {}
        self.measurements = list(filter(None, map(self._supported, self.measurements)))
        if not self.measurements:
            raise self.nothing_applies()
        self._keeps_features = any("features" in one.metric.needs for one in self.measurements)
        self.features = Features(self.model, self.data, self.layers, keep=self._keeps_features)

    def layers_for(self, metric: Metric) -> list[str]:
        if metric.takes("cuts"):
            return [cut.layer for cut in self.cuts]
        if "spatial layers" in metric.needs:
            return [name for name in self.layers if self.model.layer(name).has_positions]
        return self.layers

    def scopes(self, metric: Metric, stage: str = "measure") -> list[str]:
        """What a stage is called once for: each layer, or "" for the model as a whole."""
        return self.layers_for(metric) if metric.takes("layer", stage) else [""]

    def shown(self, layer: str) -> str:
        """An exporter may name a tensor anew in each checkpoint, and a layer's curve must not break there."""
        return self.partners.get(layer, layer) if self.is_checkpoint else layer

    def arguments(self, metric: Metric, scope: str = "") -> dict[str, Any]:
        """What every stage may take, besides the model, the data and the context."""
        return {"seed": self.seed, "layer": scope, "layers": self.layers_for(metric), "previous": self.previous}

    def release(self) -> None:
        """Give back the disk and memory that later jobs do not need."""
        self.model, self.previous = rebuilt(self.model), None
        self.features.model = self.model  # else features that stay would keep the compiled graphs
        if self.reference or not any(one.metric.is_pairwise for one in self.measurements):
            self.features = Features(self.model, self.data, self.layers, keep=False)

    def key(self, measurement: Measurement, scope: str) -> str:
        """Stands for all that a sample's result depends on, besides the sample and the code."""
        metric = measurement.metric
        layers = [scope] if scope else self.layers_for(metric) if metric.takes("layers") else []
        whole = self.everything if "fit" in metric.stages else None
        settings = self.data.statistics | measurement.options  # an option overrules the statistic of its name
        models = [self.model, self.previous if metric.is_sequential else None]
        task = None if tasks.NEEDS.keys().isdisjoint(metric.needs) else [self.model.task.name, self.model.logits]
        return keys.digest(keys.plain([settings, models, task, self.model.device.provider, layers, self.seed, whole]))

    @functools.cached_property
    def everything(self) -> str:
        """Stands for the whole data set."""
        data = self.data
        return keys.digest(
            [data.ids, keys.plain(np.array(data.digests, np.uint64)), data.class_names, data.concept_names]
        )

    def nothing_applies(self) -> Error:
        return Error(f"No default metric applies. {' '.join(dict.fromkeys(map(str, self.left_out.values())))}")

    def only(self, subset: list[int]) -> "Job":
        """The same job on some of the samples."""
        part = copy.copy(self)
        vars(part).pop("everything", None)
        part.share = subset, len(self.data)
        part.data, part.reference = self.data.only(subset), self.reference and self.reference.only(subset)
        part.features = Features(self.model, part.data, self.layers, keep=self._keeps_features)
        return part

    def _supported(self, measurement: Measurement) -> Measurement | None:
        """The reference settles which default metrics run, and on which samples."""
        if not measurement.is_default:
            return self._resolved(measurement)
        metric = measurement.metric
        theirs = [one for one in self.reference.measurements if one.metric is metric] if self.reference else []
        if self.reference and not theirs:
            return None
        try:
            resolved = self._resolved(measurement)
        except Error as error:
            self.left_out[metric.name] = error
            return None
        if theirs:
            return dataclasses.replace(resolved, subset=theirs[0].subset)
        subset = subsets.affordable(metric.default_passes, self.model, self.data, self.seed)
        return dataclasses.replace(resolved, subset=subset)

    def _resolved(self, measurement: Measurement) -> Measurement:
        metric, model, data = measurement.metric, self.model, self.data
        needs.check(metric, model, data, layers := self.layers_for(metric), self.context)
        if not layers and not metric.takes("cuts"):
            raise Error(
                f"{metric.name} needs layers with spatial axes, which {listing(self.layers)} lack. "
                "Choose earlier ones; `kq layers MODEL` shows each layer's axes."
            )
        groups = {name: group.resolve(model, data, layers, self.context) for name, group in measurement.groups.items()}
        keywords = measurement.keywords | groups
        metric.run("check", keywords, model=model, data=data, context=self.context, **self.arguments(metric))
        return dataclasses.replace(measurement, keywords=keywords)
