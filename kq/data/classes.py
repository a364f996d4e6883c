"""From the data's classes to the model's."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kq.data.labels import Classes, Labels, Targets, namesakes, plain, positions
from kq.data.sheets import Sheet, as_text
from kq.errors import Error, listing
from kq.signature import Signature

ORDERS = ("numbers", "sorted")  # the two ways in which numbered class folders are counted
ClassMap = dict[str, str] | str | None
_OPTION = "class_map= (--class-map)"
_PAIRS = re.compile(r"[^=,]+=[^=,]+(,[^=,]+=[^=,]+)*")


def read_class_map(given: Any) -> ClassMap:
    """From a dict, text such as "pug=dog,tabby=cat", one of `ORDERS`, or a sheet of two columns like the dict's."""
    if given is None or (isinstance(given, str) and given in ORDERS):
        return given
    if isinstance(given, str) and _PAIRS.fullmatch(given) and not os.path.isfile(given):  # noqa: PTH113 - may be long
        pairs = [[side.strip() for side in pair.split("=")] for pair in given.split(",")]
        if len(given := dict(pairs)) < len(pairs):
            raise Error("The class map names one of the data's classes twice. Keep one of them.")
    if isinstance(given, Mapping):
        return {as_text(own): as_text(other) for own, other in given.items()}
    if not (isinstance(given, pd.DataFrame) or (isinstance(given, str | os.PathLike) and Path(given).is_file())):
        raise Error(f"class_map is a dict, a sheet, 'pug=dog,tabby=cat', 'numbers' or 'sorted', and not {given!r}.")
    sheet = Sheet.read(given if isinstance(given, pd.DataFrame) else Path(given), is_data=lambda row: True)
    if len(columns := sheet.others()) != 2:
        raise Error(f"{sheet.name} needs two columns: the data's classes, and then the model's.")
    mapping: dict[str, str] = {}
    for row, (own, other) in enumerate(zip(*map(sheet.column, columns), strict=True)):
        if mapping.setdefault(own, other) != other:
            raise Error(f"{sheet.place(row)}, gives {own!r} a second class of the model. Keep one of them.")
    own, other = (sheet.header[n] for n in columns)
    return mapping if re.fullmatch(r"column \d+", own) else {own: other} | mapping  # the header may be an entry too


def model_classes(signature: Signature) -> tuple[str, ...]:
    """The model's class names, unless they are placeholders such as LABEL_0."""
    classes = signature.card.classes
    return () if all(name.lower() in (str(n), f"label_{n}") for n, name in enumerate(classes)) else classes


@dataclass(frozen=True)
class Translation:
    signature: Signature
    class_map: ClassMap = None

    def respelt(self, labels: Labels) -> Labels:
        """'Cat' and 'cat' in one column are one class or two, as the model's classes show."""
        classes = labels.classes
        if isinstance(classes, str) or classes.folders or not classes.alphabetical or self.signature.card.writes:
            return labels
        names, width = classes.names, self.signature.n_classes
        loose = [plain(name) for name in names]
        if len(set(loose)) == len(names):
            return labels
        known = list(self.class_map) if isinstance(self.class_map, dict) else model_classes(self.signature)
        found = list(map(namesakes(known), names))
        if not all(found) and width not in (len(names), len(set(loose))):
            twins = [name for name, key in zip(names, loose, strict=True) if loose.count(key) > 1]
            return Labels.lacking(
                f"{listing(twins, most=4)} may be the same classes. Spell them one way, or use {_OPTION}."
            )
        groups = [(key, *its) for key, its in zip(loose, found, strict=True)]
        if not all(found) and width == len(names):
            return labels
        first = dict(zip(groups[::-1], names[::-1], strict=True))
        merged = Classes.ranked([first[group] for group in groups])
        return replace(labels, classes=replace(merged, values=merged.values[classes.values]))

    def indices(self, classes: Classes, width: int | None) -> np.ndarray:
        """Each sample's class, as a position in the model's output."""
        used, inverse = np.unique(classes.values, return_inverse=True)
        found = np.array(self._indices(classes, used.tolist(), width), np.int64)
        if found.min() < 0 or (width and found.max() >= width):
            allowed = f"run from 0 to {width - 1}" if width else "start at 0"
            raise Error(
                f"The labels run from {found.min()} to {found.max()}, but the model's classes {allowed}. "
                f"Use its numbering, or give {_OPTION}."
            )
        return found[inverse]

    def flags(self, targets: Targets, width: int) -> np.ndarray:
        """Each sample's labels, as True in the columns of the model's output."""
        values, names = targets.values, targets.names
        if not targets.listed and not (np.isin(values, (0, 1)).all() and (names or values.shape[1] == width)):
            if names or (values % 1).any() or values.shape[1] == width:
                raise Error(f"The model has {width} labels. Give each sample that many of 0 or 1, or a list of names.")
            return self.flags(Targets.of_lists(values.astype(int).tolist()), width)
        if targets.listed and all(name.isdecimal() for name in names):
            columns = Classes(np.array(names, np.int64))
        elif not self.class_map and len(names) in (0, width) and not (names and model_classes(self.signature)):
            return values.astype(bool)
        else:
            columns = Classes(np.arange(len(names)), names)
        flags = np.zeros((len(values), width), bool)
        np.logical_or.at(flags.T, self.indices(columns, width), values.T)
        return flags

    def _indices(self, classes: Classes, used: list[int], width: int | None) -> Sequence[int]:
        own, numbered = model_classes(self.signature), not classes.alphabetical
        names = [(classes.names and classes.names[value]) or str(value) for value in used]
        if isinstance(self.class_map, dict):
            return self._mapped(self.class_map, names, used if numbered else None)
        if classes.folders and numbered:
            return self._folders(classes.folders, used, width)
        if classes.names and own:
            return positions(names, own, "the model's classes", used if numbered else ())
        if width and classes.names and all(classes.names) and len(classes.names) != width:
            raise Error(
                f"The data has {len(classes.names)} classes ({listing(classes.names, most=4)}), but the model has "
                f"{width} and no names to match them by. Give each its number in the model with {_OPTION}."
            )
        return used if numbered else self._counted(classes.names, used)

    def _counted(self, names: tuple[str, ...], used: list[int]) -> list[int]:
        """Names that differ only by a number, such as class_2 and class_10, can be put in order in two ways."""
        parts = [re.fullmatch(r"(\D*)(\d{1,15})(\D*)", name) for name in names]
        numbers = [int(part[2]) for part in parts if part]
        is_series = all(parts) and len({part.group(1, 3) for part in parts if part}) == 1
        if not is_series or numbers == sorted(numbers) or self.class_map == "sorted":
            return used
        if self.class_map != "numbers":
            raise _in_doubt(names)
        return np.argsort(np.argsort(numbers))[used].tolist()

    def _mapped(self, mapping: dict[str, str], names: list[str], numbers: list[int] | None) -> list[int]:
        keys, own = [str(int(name)) if name.isdecimal() else name for name in mapping], self.signature.card.classes
        find, others = namesakes(keys), list(mapping.values())
        found = []
        for n, name in enumerate(names):
            rows = find(str(int(name)) if name.isdecimal() else name) or (find(str(numbers[n])) if numbers else [])
            if len(rows) != 1 and not (own and not rows and namesakes(own)(name)):
                raise Error(f"The class map needs one entry for the data's class {name!r}. It has {listing(keys)}.")
            other = others[rows[0]] if rows else name
            is_number = other.isdecimal() and other not in own
            found += [int(other)] if is_number else positions([other], own, "the model's classes")
        return found

    def _folders(self, folders: tuple[str, ...], used: list[int], width: int | None) -> Sequence[int]:
        """torchvision and Keras count folders as text sorts: 0, 1, 10, 11, 2. Other code reads the number."""
        spelt, own = {int(name): name for name in folders}, self.signature.card.classes
        if not self.class_map and set(folders) <= set(own):
            return [own.index(spelt[value]) for value in used]
        width = width or len(folders)
        is_padded = len(set(map(len, folders))) == 1 and any(name != str(int(name)) for name in folders)
        every = folders if len(folders) == width else sorted(map(str, range(width)))
        as_text = {int(name): rank for rank, name in enumerate(every)}
        if self.class_map == "numbers" or not spelt.keys() <= as_text.keys():
            return used
        in_order = list(as_text) == sorted(as_text)
        if self.class_map == "sorted" or (in_order and max(as_text) >= width):
            return [as_text[value] for value in used]
        if is_padded or model_classes(self.signature) or all(as_text[value] == value for value in spelt):
            return used
        raise _in_doubt(every)


def _in_doubt(names: Sequence[str]) -> Error:
    return Error(
        f"The classes are numbered, and training may have counted them as text ({', '.join(names[:4])}, ...) "
        "or as numbers. Say which with class_map='sorted' or class_map='numbers' (--class-map)."
    )
