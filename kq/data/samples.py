"""A data set bound to a model: checked once, then served in batches."""

import copy
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from kq.data import hashes, sounds, tokens
from kq.data.arrays import scattered
from kq.data.boxes import Objects
from kq.data.categories import captions, units_of
from kq.data.classes import ClassMap, Translation, model_classes
from kq.data.excerpt import Excerpt
from kq.data.labels import Classes, Labels, Targets
from kq.data.legend import Legend
from kq.data.preprocess import Choice
from kq.data.sequences import Padder
from kq.data.sources import Sample, Source
from kq.data.survey import Survey, naming
from kq.errors import Error, listing
from kq.plugin.context import Context
from kq.signature import Inputs

FOR_A_LAYERS_SCALE = 100  # samples


@dataclass(frozen=True, eq=False)
class Batch:
    """Some samples, with their `inputs`, `labels`, `masks`, `concepts`, `ids` and `indices` in `data`.

    What the data lacks is None. A mask is 1 on the object, 0 off it and -1 where undecided.
    """

    inputs: Inputs  # an array for a model with one input, else a dict by name
    labels: np.ndarray | None
    masks: np.ndarray | None  # 1 foreground, 0 background, -1 undecided or padding
    concepts: np.ndarray | None  # 0 none, -1 ignored or padding
    ids: list[str]
    indices: list[int]  # positions in `data`
    data: "Samples" = field(repr=False)
    seed: int = 0
    cache: dict = field(default_factory=dict, repr=False)  # for work that several metrics share
    context: Context = field(default_factory=Context, repr=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> np.ndarray | None:
        """The labels as (samples, k) numbers, for regression and for several labels a sample."""
        return None if self.data.targets is None else self.data.targets[self.indices]

    @property
    def main(self) -> np.ndarray:
        """The input at which noise enters and gradients end."""
        return self.inputs[self.data.signature.inputs[0].name] if isinstance(self.inputs, dict) else self.inputs

    def units(self, grid: int) -> np.ndarray | None:
        """Each position's unit, where the data has its own: a table's categories, or `grid` windows a second."""
        if rate := self.data.signature.card.sample_rate:
            return sounds.windows(self.main[0].size, rate, grid)
        return self.data.units

    def rng(self, i: int, *purpose: str | int) -> np.random.Generator:
        """Random numbers for the batch's i-th sample, which depend only on the seed, its id and the purpose."""
        key = json.dumps([self.seed, self.ids[i], *purpose], default=int)
        return np.random.Generator(np.random.SFC64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:16])))


class Samples:
    """A data set that is bound to a model, with its `ids`, `labels`, `targets`, `class_names` and `scale`.

    `has` names the annotations that are there. It never changes, so threads can share it.
    """

    def __init__(
        self,
        source: Source,
        rows: np.ndarray,
        ids: list[str],
        labels: Labels | None,
        translation: Translation,
        mask_coding: str | None,
        concept_names: dict[int, str],
        notes: list[str],
        threads: int,
    ) -> None:
        """`rows` are the source's samples that are in use."""
        forms = {"labels": labels.classes, "targets": labels.targets} if labels else {}
        self._lacks = {kind: form for kind, form in forms.items() if isinstance(form, str)}
        self._texts = labels.texts() if labels and source.signature.card.writes else []
        if len(self._lacks) == 2 and not self._texts:
            notes.append(f"The labels are left aside. {self._lacks['labels']}")
        self._classes = classes = labels.classes if labels and isinstance(labels.classes, Classes) else None
        self._targets = targets = labels.targets if labels and isinstance(labels.targets, Targets) else None
        self._source, self._rows, self._translation = source, rows, translation
        self.signature, self.ids, self.concept_names, self.notes = source.signature, ids, concept_names, notes
        self.has = frozenset([*source.maps, *forms.keys() - self._lacks.keys()])
        self.labels = classes.values if classes else None
        self.class_names = tuple(name or str(n) for n, name in enumerate(classes.names)) if classes else ()
        self.targets = targets.values.astype(float) if targets else None
        self.target_names = targets.names if targets else ()
        self.units = units_of(source.features)  # of a table whose one-hot columns belong together
        self._main = source.main
        padding = self.signature.padding
        self._padder = Padder(self.signature, padding, source.pad_id) if padding else None
        self._legends = {kind: Legend.read(maps, kind, rows, mask_coding) for kind, maps in source.maps.items()}
        survey = Survey(source, rows, ids, self._padder, threads)
        self.shapes, self.scale, self.channel_scales = survey.shapes, survey.scales.scale(), survey.scales.by_channel()
        self._kinds = survey.kinds
        meaning = self._legends, self.target_names, translation.class_map
        self.digests = hashes.of_rows({"content": survey.contents, **self._truths()}, meaning).tolist()
        notes += survey.notes + [note for legend in self._legends.values() for note in legend.notes]
        ranked = classes and classes.alphabetical and len(classes.names) == self.signature.n_classes
        if ranked and not (model_classes(self.signature) or translation.class_map):
            notes.append(f"The model names no classes, so they are taken in sorted order: {listing(self.class_names)}.")

    def __len__(self) -> int:
        return len(self.ids)

    def require(self, kind: str, user: str) -> None:
        """Raise unless there are "labels", "targets", "masks" or "concepts" for `user`, such as a metric."""
        if kind in self._lacks:
            what = "classes" if kind == "labels" else "numbers"
            raise Error(f"{user} needs {kind}, and the data's are no {what}. {self._lacks[kind]}")
        if kind not in self.has:
            option = "labels" if kind == "targets" else kind
            column = " A sheet's own column is named with label= (--label)." * (option == "labels")
            raise Error(
                f"{user} needs {kind}, and the data has none. Give them as {option}=, or with --{option}.{column}"
            )

    def references(self) -> list[str]:
        """The text that the model should write for each sample."""
        if not self._texts:
            raise Error(
                "This needs the text that the model should write for each sample, and the data has none. Give them as "
                "labels= (--labels), or name a sheet's own column with label= (--label)."
            )
        if "" in self._texts:
            raise Error(f"Sample {self.ids[self._texts.index('')]!r} has no reference. Fill it in, or remove it.")
        return self._texts

    def require_whole(self, user: str) -> None:
        if cut := [name for name, row in zip(self.ids, self._rows.tolist(), strict=True) if self._source.is_cut(row)]:
            raise Error(
                f"{user} needs whole recordings, and the model hears only the start of {listing(cut, most=3)}. Split "
                "them, each part with its own text."
            )

    def model_labels(self) -> np.ndarray:
        """The labels as indices into the model's output. Raises where they cannot be the model's classes."""
        self.require("labels", "This measure")
        return self._model_labels

    @functools.cached_property
    def _model_labels(self) -> np.ndarray:
        assert self._classes
        return self._translation.indices(self._classes, self.signature.n_classes)

    def model_flags(self, width: int) -> np.ndarray:
        """For a model with `width` labels, any number of which can hold: (samples, width), True where one does."""
        if self._targets and (self._targets.listed or self._targets.values.shape[1] == width or not self._classes):
            return self._translation.flags(self._targets, width)
        self.require("labels", "This measure")
        assert self._classes
        return self._translation.indices(self._classes, width)[:, None] == np.arange(width)

    def model_numbers(self, names: Sequence[str]) -> np.ndarray:
        """The model's class for each name, by `class_map` or else by the model's own names."""
        return self._translation.indices(Classes.ranked(names), None)

    @property
    def class_map(self) -> ClassMap:
        return self._translation.class_map

    @property
    def preprocess(self) -> Choice | None:
        """What the user chose for the pictures. None stands for the model's own."""
        return self._source.choice

    def boxes(self, i: int) -> Objects:
        """A sample's true boxes, where its masks or concepts came from COCO's JSON."""
        with naming(self.ids[i]):
            return Objects.of(self._source, self._rows[i])

    def label_name(self, i: int) -> str:
        """A sample's class as a person knows it."""
        if self._texts or self.labels is None:
            return self._texts[i] if self._texts else ""
        own, is_mapped = model_classes(self.signature), isinstance(self._translation.class_map, dict)
        if is_mapped or (own and not self.class_names):
            with suppress(Error, IndexError):  # a measure that needs no labels still names its samples
                return own[self._model_labels[i]] if own else str(self._model_labels[i])
        return self.class_names[self.labels[i]] if self.class_names else str(self.labels[i])

    def groups(self, size: int, indices: Iterable[int] | None = None) -> list[list[int]]:
        """Lists of up to `size` samples that can share a batch."""
        chosen = np.arange(len(self)) if indices is None else _as_indices(indices)
        kinds = self._kinds[chosen]
        alike = (chosen[kinds == kind].tolist() for kind in pd.unique(kinds))
        return [group[start : start + size] for group in alike for start in range(0, len(group), size)]

    def batches(self, size: int, *, seed: int = 0, indices: Iterable[int] | None = None) -> Iterator[Batch]:
        """The samples, as batches of up to `size`."""
        return (self.batch(group, seed=seed) for group in self.groups(size, indices))

    def longest(self) -> Batch:
        """The longest sample, alone. Where the samples are all of one size, that is the first."""
        return self.batch([self.shapes.index(max(self.shapes))])

    def batch(self, indices: Sequence[int], *, seed: int = 0, context: Context | None = None) -> Batch:
        chosen = _as_indices(indices)
        indices, kinds = chosen.tolist(), self._kinds[chosen]
        if not indices or ((kinds != kinds[0]).any() and not (self._padder and self._padder.mixes)):
            raise Error("A batch needs one or more samples of one length. Take its indices from groups().")
        if self._source.is_uniform:
            block = self._source.block(self._rows[chosen])
        else:
            longest = max(self.shapes[i] for i in indices)
            block = Sample.stacked([self._read(i, longest) for i in indices])
        inputs = {name: np.ascontiguousarray(array) for name, array in block.inputs.items()}
        maps = {kind: legend.decode(block.maps[kind]) for kind, legend in self._legends.items()}
        return Batch(
            inputs=inputs if len(inputs) > 1 else inputs[self._main.name],
            labels=None if self.labels is None else self.labels[chosen],
            masks=maps.get("masks"),
            concepts=maps.get("concepts"),
            ids=[self.ids[i] for i in indices],
            indices=indices,
            data=self,
            seed=seed,
            context=context or Context(),
        )

    @property
    def statistics(self) -> dict[str, np.ndarray]:
        """What a sample's result can take from all the other samples."""
        return {"scale": self.scale}

    def only(self, indices: list[int]) -> Self:
        """Some of the samples, with all that is known of the whole set."""
        part = copy.copy(self)
        vars(part).pop("_model_labels", None)
        for name in ("ids", "shapes", "digests"):
            setattr(part, name, [getattr(self, name)[i] for i in indices])
        part._rows, part._kinds = self._rows[indices], self._kinds[indices]
        part._texts = self._texts and [self._texts[i] for i in indices]
        if self._classes:
            part.labels = self._classes.values[indices]
            part._classes = replace(self._classes, values=part.labels)
        if self._targets:
            part.targets = self._targets.values[indices].astype(float)
            part._targets = replace(self._targets, values=self._targets.values[indices])
        return part

    def for_scale(self) -> "Samples":
        """A part of the whole set that no limit changes, without labels or maps."""
        bare = copy.copy(self._source)
        bare.maps = {}

        def is_sound(row: int) -> bool:
            with suppress(Error):  # a damaged sample matters only if it is in use
                sample = bare.sample(row)
                return not self._padder or self._padder.needed(sample) > 0
            return False

        if not (rows := list(filter(is_sound, scattered(len(bare), FOR_A_LAYERS_SCALE)))):
            return self
        return Samples(bare, np.array(rows), list(map(str, rows)), None, self._translation, None, {}, [], 1)

    def outline(self) -> Self:
        """A copy for another machine: all that is known of the whole set, but only the first sample of each shape."""
        light = copy.copy(self)
        light._source = Excerpt(self._source, self.read(group[0] for group in self.groups(len(self))))
        light.notes = []
        return light

    def read(self, indices: Iterable[int]) -> dict[int, Sample]:
        """Some samples as plain arrays, for `holding`."""
        return {self._rows[i]: Excerpt.detached(self._read(i, self.shapes[i])) for i in indices}

    def holding(self, samples: dict[int, Sample]) -> Self:
        """A copy of an outline that can also serve these samples."""
        assert isinstance(self._source, Excerpt)
        fuller = copy.copy(self)
        fuller._source = self._source.extended(samples)
        return fuller

    def picture(self, i: int) -> np.ndarray | None:
        """A sample as the model sees it, in 8-bit RGB, if it is an image."""
        if not self._main.is_image:
            return None
        pixels = self._source.picture(self._rows[i])
        return np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8, order="C")

    def sound(self, i: int) -> tuple[np.ndarray, float, float] | None:
        """A recording's spectrogram, its seconds, and the share of the padded input that it fills."""
        if not (rate := self.signature.card.sample_rate):
            return None
        sample = self._source.sample(self._rows[i])
        waveform = (self._padder.real(sample) if self._padder else sample.inputs[self._main.name]).ravel()
        return sounds.spectrogram(waveform, rate), len(waveform) / rate, len(waveform) / self.shapes[i][0]

    def words(self, i: int) -> list[str] | None:
        """A sample's tokens, special ones included and padding left out, if it is token ids."""
        if not self._main.is_token_ids:
            return None
        sample = self._source.sample(self._rows[i])
        ids = self._padder.real(sample) if self._padder else sample.inputs[self._main.name]
        return tokens.readable(ids.tolist(), self.signature.card.tokenizer)

    def cells(self, i: int) -> list[str] | None:
        """A row of a sheet of numbers, as "column=value" for each unit."""
        if not self._source.features:
            return None
        return captions(self._source.features, self._source.sample(self._rows[i]).inputs[self._main.name])

    def _read(self, i: int, shape: tuple) -> Sample:
        with naming(self.ids[i]):
            sample = self._source.sample(self._rows[i])
        return self._padder.pad(sample, *shape) if self._padder else sample

    def _truths(self) -> dict[str, np.ndarray]:
        """Each sample's labels in all their forms, with texts as hashes."""
        found = {"labels": self.labels, "targets": self.targets}
        if self._texts:
            found["texts"] = hashes.of_texts(self._texts)
        elif self.class_names:
            found["names"] = hashes.of_texts(self.class_names)[self.labels]
        return {name: array for name, array in found.items() if array is not None}


def _as_indices(indices: Iterable[int]) -> np.ndarray:
    return np.asarray(indices, int) if isinstance(indices, np.ndarray) else np.fromiter(indices, int)
