"""The user's data, before it meets a model."""

import copy
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from kq.data import arrays, files, formats, headers, keys, loaders
from kq.data.arrays import Mapped, Rows
from kq.data.binding import Files, Recordings, Text, as_inputs, source_of
from kq.data.categories import Feature
from kq.data.classes import Translation, read_class_map
from kq.data.files import Folder
from kq.data.labels import Labels
from kq.data.legend import CODINGS
from kq.data.masks import find_maps
from kq.data.preprocess import Choice, parse
from kq.data.samples import Samples
from kq.data.tables import SheetData, read_labels
from kq.errors import Error, listing, unknown
from kq.signature import Signature

Names = str | Sequence[str] | None


class Dataset:
    """Samples to measure a model on, with any labels, foreground masks and concept maps.

    `inputs` is an array exactly as the model takes it, a dict of arrays for several inputs, a list of sentences or of
    pairs, a data frame, or a DataLoader or tf.data set. `Dataset.read` reads files.
    """

    def __init__(
        self,
        inputs: Any,
        *,
        labels: Any = None,
        masks: Any = None,
        concepts: Any = None,
        ids: Sequence[Any] | None = None,
        class_names: Sequence[str] | None = None,
        concept_names: Mapping[int, str] | None = None,
        columns: Names = None,
        label: Names = None,
        class_map: Any = None,
        mask_coding: str | None = None,
    ) -> None:
        paths = type(inputs) is list and any(isinstance(item, os.PathLike) for item in inputs)
        if paths or any(isinstance(given, str | os.PathLike) for given in (inputs, labels, masks, concepts)):
            raise Error("Dataset takes arrays or a list of sentences. Read files with Dataset.read(path).")
        if isinstance(inputs, pd.DataFrame):
            inputs = SheetData(inputs, _names(columns), _names(label), labelled=labels is not None)
        elif columns is not None or label is not None:
            raise Error("columns= and label= name the columns of a sheet, and this data is none. Leave them out.")
        self._from_loader = loaders.is_loader(inputs)
        if self._from_loader:
            if any(given is not None for given in (labels, masks, concepts, ids)) and loaders.shuffles(inputs):
                raise Error(
                    "The loader shuffles, so labels, masks and ids would not meet their samples. Turn that off."
                )
            inputs, own_labels, own_ids = loaders.drain(inputs)
            labels, ids = own_labels if labels is None else labels, own_ids if ids is None else ids
        self._inputs = as_inputs(inputs)
        self._class_names = class_names
        self._labels = None if labels is None else Labels.of(labels, class_names)
        self._maps: dict[str, Rows] = {
            kind: arrays.as_rows(maps, kind)
            for kind, maps in (("masks", masks), ("concepts", concepts))
            if maps is not None
        }
        self._ids = None if ids is None else [str(name) for name in np.atleast_1d(arrays.as_array(ids, "ids"))]
        self._concept_names = {int(value): str(name) for value, name in (concept_names or {}).items()}
        self._preprocess: Choice | None = None
        self._limit: int | None = None
        self._notes: list[str] = []
        self._declare(class_map, mask_coding)
        if not len(self):
            raise Error("The data set is empty. Give at least one sample.")
        if repeated := [name for name, count in Counter(self._ids or []).items() if count > 1]:
            raise Error(f"Several samples have the id {listing(repeated, 'or', 3)}. Give each an id of its own.")

    @classmethod
    def read(
        cls,
        path: str | os.PathLike | pd.DataFrame,
        *,
        labels: Any = None,
        masks: Any = None,
        concepts: Any = None,
        preprocess: Any = None,
        limit: int | None = None,
        columns: Names = None,
        label: Names = None,
        class_map: Any = None,
        mask_coding: str | None = None,
    ) -> Self:
        """Read pictures, recordings, arrays, a table or sentences. The size and layout come from the model, later.

        `labels` is a sheet, `masks` a folder of pictures, a sheet of boxes or COCO's JSON, and `concepts` such a folder
        or JSON, all matched by name. Each can also be an array or a .npy file in the samples' order. `columns` and
        `label` name a sheet's inputs, in the model's order, and its target. `class_map` takes the data's classes to
        the model's. `limit` keeps so many samples, from all the classes.
        """
        if limit is not None and not (isinstance(limit, int | np.integer) and limit > 0):
            raise Error(f"The limit must be a whole number of at least 1, not {limit!r}.")
        labels, masks, concepts = map(_located, (labels, masks, concepts))
        if isinstance(labels, Path) and labels.suffix.lower() == ".json" and concepts is None:
            labels, concepts = None, labels  # COCO's boxes are a detector's labels
        maps = {kind: value for kind, value in (("masks", masks), ("concepts", concepts)) if value is not None}
        source, joined = _located(path), _is_sheet(labels, bool(label))
        table = None
        if isinstance(source, pd.DataFrame) or _is_sheet(source):
            table = SheetData(source, _names(columns), [] if joined else _names(label), labelled=labels is not None)
            data, names = cls(table, ids=table.ids()), None
        elif columns is not None or (label is not None and not joined):
            raise Error("columns= and label= name the columns of a sheet, and this data is none. Leave them out.")
        else:
            data, names = cls._open(source, [value for value in maps.values() if isinstance(value, Path)])
        data._limit, data._preprocess = limit, parse(preprocess)
        data._declare(class_map, mask_coding)
        names = names or data._ids or [str(n) for n in range(data._count())]
        if labels is not None:
            by_name = joined or isinstance(labels, Path)
            data._labels = read_labels(labels, _names(label), names, table) if by_name else Labels.of(labels)
        for kind, value in maps.items():
            by_name = isinstance(value, Path)
            data._maps[kind], called = (
                find_maps(value, kind, names, not limit) if by_name else (arrays.as_rows(value, kind), {})
            )
            data._concept_names = called or data._concept_names
        return data

    def with_preprocess(self, preprocess: Any) -> Self:
        """The same samples, prepared another way."""
        changed = copy.copy(self)
        changed._preprocess = parse(preprocess)
        return changed

    def __len__(self) -> int:
        return min(self._count(), self._limit or self._count())

    def __repr__(self) -> str:
        extras = [*(["labels"] if self._labels else []), *self._maps]
        return f"<kq.Dataset of {len(self)} samples{' with ' if extras else ''}{', '.join(extras)}>"

    def prepare(self, signature: Signature, threads: int = 1) -> Samples:
        """Bind the data to a model. One pass checks every sample, so that a fault shows before any long work."""
        notes, inputs, labels = list(self._notes), self._inputs, self._labels
        features: tuple[Feature, ...] = ()
        if isinstance(inputs, SheetData):
            inputs, own_labels, features = inputs.bind(signature, notes)
            inputs, labels = as_inputs(inputs), labels or (own_labels and own_labels.named(self._class_names))
        if isinstance(inputs, dict):
            inputs, labels = self._by_key(inputs, signature, notes)
        if self._from_loader:
            loaders.check_batched(inputs, signature.inputs[0])
        source = source_of(inputs, self._maps, self._preprocess, signature, notes)
        source.features, total = features, len(source)
        counts = {"labels": labels and labels.count(), "ids": self._ids and len(self._ids)}
        for what, count in (counts | {kind: len(rows) for kind, rows in source.maps.items()}).items():
            if count not in (None, total):
                raise Error(f"There are {total} samples but {count} {what}. Give one for each sample.")
        translation = Translation(signature, self._class_map)
        labels = labels and translation.respelt(labels)
        rows = _kept(total, self._limit or total, labels)
        ids = list(map(self._ids.__getitem__ if self._ids else str, rows.tolist()))
        labels, concept_names = labels and labels.take(rows), dict(self._concept_names)
        return Samples(source, rows, ids, labels, translation, self._mask_coding, concept_names, notes, threads)

    @classmethod
    def _open(cls, path: Path, maps: list[Path]) -> tuple[Self, list[str] | None]:
        """The data at `path`, and for pictures the file names by which other files are matched to them."""
        if isinstance(path, Mapped):
            return cls(path), None
        suffix = path.suffix.lower()
        if path.is_dir() or suffix in files.PICTURES + files.SOUNDS:
            folder = Folder.read(path, without=maps, sounds=True).photographs(maps if path.is_dir() else [])
            root, classes = folder.root.resolve(), folder.classes()
            kind = Recordings if folder.names[0].lower().endswith(files.SOUNDS) else Files
            data = cls(kind(root / name for name in folder.names), ids=folder.ids())
            data._labels, data._notes = Labels.of_folders(classes) if classes else None, folder.note()
            return data, folder.names
        if suffix == ".npz":
            stored = arrays.read_npz(path)
            extras = {key: stored.pop(key) for key in ("labels", "masks", "concepts", "ids") if key in stored}
            stored = {key: array for key, array in stored.items() if np.ndim(array)}  # a single number is a setting
            if not stored:
                raise Error(f"{path} holds no inputs. Save them under the key 'inputs'.")
            return cls(stored, **extras), None  # type: ignore[arg-type]
        if suffix == ".txt":
            lines = [line for line in map(str.strip, formats.read_text(path).split("\n")) if line]
            if len(lines) > 1 and all("\t" in line for line in lines):
                raise Error(f"Every line of {path} has a tab. If it is a sheet, give it a header and name it .tsv.")
            return cls(lines), None
        kinds = listing((".npy", ".npz", ".txt", *formats.SUFFIXES), "or", 12)
        raise Error(f"Cannot tell what {path} holds. Give pictures, recordings, or a file that ends in {kinds}.")

    def _declare(self, class_map: Any, mask_coding: str | None) -> None:
        if mask_coding is not None and mask_coding not in CODINGS:
            raise unknown("mask coding", mask_coding, CODINGS)
        self._class_map, self._mask_coding = read_class_map(class_map), mask_coding

    def _count(self) -> int:
        inputs = self._inputs
        if isinstance(inputs, dict):
            inputs = next((inputs[key] for key in keys.likely_inputs(list(inputs)) or inputs), ())
        return len(inputs)

    def _by_key(self, given: dict[str, Any], signature: Signature, notes: list[str]) -> tuple[Any, Labels | None]:
        """The inputs by the model's names, and the labels. Only the model can tell whether `y` is one of its inputs."""
        used, main = keys.of_inputs(given, signature), signature.inputs[0].name
        spare, labels = [key for key in given if key not in used.values()], self._labels
        if labels is None and (found := keys.of_labels(spare, used[main])):
            labels = Labels.lacking(f"{listing(found)} could each be them. Keep one.")
            if len(found) == 1:
                labels = Labels.of(given[found[0]], self._class_names)
            spare = [key for key in spare if key not in found]
        if spare:
            notes.append(f"The model does not take {listing(spare)}. Its input is {used[main]!r}.")
        inputs = {name: given[key] for name, key in used.items()}
        return inputs[main] if isinstance(inputs[main], Text) else inputs, labels


def _kept(total: int, limit: int, labels: Labels | None) -> np.ndarray:
    """The first samples of each class: one of each, and then in proportion. A larger limit only adds samples."""
    if limit >= total or labels is None or isinstance(labels.classes, str):
        return np.arange(min(limit, total))
    classes = pd.Series(labels.classes.values).groupby(labels.classes.values)
    return np.sort(np.argsort((classes.cumcount() / classes.transform("size")).to_numpy(), kind="stable")[:limit])


def _names(given: Names) -> list[str]:
    return [] if given is None else [str(name) for name in ([given] if isinstance(given, str | int) else given)]


def _is_sheet(given: Any, is_asked: bool = False) -> bool:
    """A data frame without ids is an array, in the samples' order."""
    if isinstance(given, pd.DataFrame):
        named = any(headers.key(str(name)) in headers.ID for name in given.columns)
        return is_asked or named or (given.shape[1] > 1 and any(kind.kind not in "biuf" for kind in given.dtypes))
    return isinstance(given, Path) and given.suffix.lower() in formats.SUFFIXES and given.is_file()


def _located(given: Any) -> Any:
    """A path that exists, or the array in a .npy file. What is no path stays as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    found = Path(given).expanduser()
    if not str(given) or not found.exists():
        raise Error(f"There is no file or folder {str(given)!r}. Check the path.")
    return Mapped(found) if found.suffix.lower() == ".npy" else found
