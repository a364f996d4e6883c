"""What a report holds: enough to draw it again without the model, the data or the plugin."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, SupportsBytes

import numpy as np
import pandas as pd
from PIL import Image

from kq.plugin.result import Array, Quantity, Remark
from kq.plugin.verdict import Verdict

TEXT_COLUMNS = ["model", "metric", "layer", "quantity", "item", "versus", "status", "reason"]
COLUMNS = ["model", "metric", "layer", "quantity", "item", "versus", "value", "low", "high", "n", "status", "reason"]
PICTURE_SIDE = 192
FEW_MODELS = 4  # so many can be shown side by side
EXTENT = "extent"  # a metric's array that says which part of the input its maps cover, as `kq.Positions` gives it
AGREEMENT = "_agreement"  # after a map's name, it makes the quantity that compares two models' maps


@dataclass(frozen=True)
class MetricInfo:
    """A metric's declaration, and the options that it ran with."""

    title: str
    quantities: dict[str, Quantity]
    arrays: dict[str, Array] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    citation: str = ""
    version: int = 1
    subset: list[int] | None = None  # the samples that it got, if not all

    @classmethod
    def of(cls, metric: Any, options: dict[str, Any]) -> Self:
        return cls(metric.title, dict(metric.quantities), dict(metric.arrays), options, metric.citation, metric.version)


@dataclass(frozen=True)
class ModelInfo:
    """A model as it was run. `layers` are in depth order, and `gradients` says how gradients were had."""

    layers: list[str]
    provider: str = ""
    digest: str = ""
    framework: str = ""
    gradients: str = ""


@dataclass(frozen=True)
class Preview:
    """A sample as a person sees it. `mask` is 1 on the foreground, 0 on the background and -1 where undecided."""

    index: int
    picture: np.ndarray | None = None
    mask: np.ndarray | None = None
    words: list[str] | None = None
    label: str = ""
    seconds: float = 0  # of a recording, whose picture is its spectrogram
    share: float = 1  # of the padded input, that the recording fills

    def heard(self, units: np.ndarray) -> np.ndarray:
        """The part of a map over time that lies over the recording."""
        end = round(len(units) * self.share) if self.share < 1 else np.flatnonzero(~np.isnan(units))[-1] + 1
        return units[: max(end, 1)]

    def has_a_word_for_each(self, units: np.ndarray) -> bool:
        """The words may come with or without the padding."""
        return bool(self.words) and len(self.words or ()) in (len(units), np.isfinite(units).sum())

    def shrunk(self) -> "Preview":
        """At the size that a report keeps."""
        picture, mask = self.picture, self.mask
        if picture is None or max(picture.shape[:2]) <= PICTURE_SIDE:
            return self
        image = Image.fromarray(picture)
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE), Image.Resampling.LANCZOS)
        if mask is not None and mask.shape == picture.shape[:2]:
            small = Image.fromarray(mask.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
            mask = np.asarray(small).astype(np.int8)
        return replace(self, picture=np.asarray(image), mask=mask)


class Contents:
    """The parts of a report, in the form that they keep through saving and opening."""

    def __init__(
        self,
        rows: pd.DataFrame | list[dict[str, Any]],
        arrays: Mapping[tuple[str, str, str, str], np.ndarray],
        *,
        metrics: Mapping[str, MetricInfo],
        models: Mapping[str, ModelInfo],
        ids: Iterable[str],
        previews: Iterable[Preview],
        provenance: Mapping[str, Any],
        notes: Iterable[str] = (),
        pictures: Mapping[tuple[str, str, str], SupportsBytes] | None = None,
        verdicts: Iterable[Verdict] = (),
    ) -> None:
        self.table = pd.DataFrame()
        self.remarks: dict[str, list[Remark]] = {}  # the parts of the table's reasons
        self.add_rows(rows)
        self.arrays = {key: np.asarray(array) for key, array in arrays.items()}
        self.metrics = dict(metrics)
        self.models = dict(models)
        self.ids = [str(name) for name in ids]
        self.previews = [preview.shrunk() for preview in previews]
        self.provenance = dict(provenance)
        self.notes = list(notes)
        self.verdicts = list(verdicts)
        self._pictures = dict(pictures or {})

    @property
    def pictures(self) -> dict[tuple[str, str, str], bytes]:
        """The metrics' own, as PNG, by model, metric and caption. They are drawn on first use."""
        return {key: png for key, picture in self._pictures.items() if (png := bytes(picture))}

    @pictures.setter
    def pictures(self, pictures: dict[tuple[str, str, str], bytes]) -> None:
        self._pictures = dict(pictures)

    @property
    def axis(self) -> str:
        """What tables and curves run along: "model" where models with the same layers form a series, else "layer"."""
        if len(self.models) < 2 or len({tuple(model.layers) for model in self.models.values()}) > 1:
            return "layer"
        kinds = self.table.assign(paired=self.table["versus"] != "").groupby(["metric", "quantity"])["paired"]
        has_differences = (kinds.nunique() > 1).any()
        return "layer" if has_differences and len(self.models) <= FEW_MODELS else "model"

    def add_rows(self, rows: pd.DataFrame | list[dict[str, Any]]) -> None:
        """Each has the table's columns, and may have an `Estimate`'s remarks as dicts."""
        rows = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
        for row in (row for row in rows if isinstance(row.get("remarks"), list | tuple) and row["remarks"]):
            if row.get("reason") == "; ".join(map(str, remarks := [Remark(**part) for part in row["remarks"]])):
                self.remarks[row["reason"]] = remarks

        def column(name: str) -> Any:
            values = [row.get(name) for row in rows]
            if name in TEXT_COLUMNS:
                return pd.Series(["" if pd.isna(x) else x for x in values], dtype="str")
            return np.array(values, np.int64 if name == "n" else np.float64)

        frame = pd.DataFrame({name: column(name) for name in COLUMNS})
        self.table = pd.concat([self.table, frame], ignore_index=True) if len(self.table) else frame

    def map_keys(self) -> list[tuple[str, str, str, str]]:
        """The keys of the arrays that are drawn over the inputs."""
        maps = {(metric, name) for metric, info in self.metrics.items() for name, x in info.arrays.items() if x.map}
        keys = [key for key, array in self.arrays.items() if (key[1], key[3]) in maps and array.ndim > 1 and array.size]
        # Where a metric says what its maps cover, a map of which it says nothing has no place on the input.
        return [key for key in keys if EXTENT not in self.metrics[key[1]].arrays or (*key[:3], EXTENT) in self.arrays]

    def scale_of(self, metric: str, name: str) -> Any:
        """The option that an array is relative to: a number, one for each unit, or a dict of those by model."""
        info = self.metrics[metric]
        return info.options.get(info.arrays[name].relative_to) if name in info.arrays else None

    def comparable(self, model: str, metric: str, layer: str, name: str) -> np.ndarray:
        """An array in a form that models and columns share: over the whole input, and as a share of its scale."""
        from kq.fitting import framed

        array, scale = self.arrays[model, metric, layer, name], self.scale_of(metric, name)
        extent, declared = self.arrays.get((model, metric, layer, EXTENT)), self.metrics[metric].arrays.get(name)
        if extent is not None and declared and declared.map:
            array = framed(array, extent)
        if scale is None:
            return array
        scale = np.asarray(scale[model] if isinstance(scale, dict) else scale, np.float32)
        if scale.shape != array.shape[1:]:  # one number, or columns that the user has joined into units
            scale = np.sqrt(np.mean(scale**2))
        return array / np.where(scale > 0, scale, np.nan)
