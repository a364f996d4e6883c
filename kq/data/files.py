"""Finding the pictures in a folder, and matching masks and rows to samples by name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from kq.errors import Error, listing

PICTURES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
_COMPANIONS = (".csv", ".tsv", ".txt", ".md", ".json", ".xml", ".html", "")
_NOT_CLASSES = {"images", "masks", "annotations"}


@dataclass(frozen=True)
class Folder:
    """The pictures under `root`, in the order of their names, and the files that were passed over."""

    root: Path
    names: list[str]
    skipped: list[str]

    @classmethod
    def read(cls, path: Path, without: Sequence[Path] = ()) -> Self:
        if path.is_file():
            return cls(path.parent, [path.name], [])
        excluded = {other.resolve() for other in without}
        files = []
        for parent, folders, names in os.walk(path, followlinks=True, onerror=_unreadable):
            folders[:] = [name for name in folders if _visible(name) and Path(parent, name).resolve() not in excluded]
            files += [Path(parent, name).relative_to(path) for name in names if _visible(name)]
        pictures = sorted(file.as_posix() for file in files if file.suffix.lower() in PICTURES)
        if not pictures:
            held = f", only {listing(sorted(files), most=3)}" if files else ""
            raise Error(f"{path} holds no pictures{held}. Give a folder of JPEG, PNG, WebP, TIFF or BMP files.")
        skipped = sorted(file.as_posix() for file in files if file.suffix.lower() not in PICTURES + _COMPANIONS)
        return cls(path, pictures, skipped)

    def ids(self) -> list[str]:
        """File names, with the folder and then the extension only where they are needed to tell two apart."""
        forms = [(PurePosixPath(name).stem, _stem(name), name) for name in self.names]
        counts = [Counter(level) for level in zip(*forms, strict=True)]
        return [next(form for form, count in zip(three, counts, strict=True) if count[form] == 1) for three in forms]

    def classes(self) -> list[str] | None:
        """Each picture's class folder, if every picture lies directly in one."""
        folders = [name.rpartition("/")[0] for name in self.names]
        tops = {folder.partition("/")[0] for folder in folders}
        reserved = sorted(top for top in tops if top.lower() in _NOT_CLASSES)
        if reserved and len(tops) > 1:
            raise Error(
                f"{self.root} has pictures in {listing(reserved)} and elsewhere, and these do not look like classes. "
                "Give the folder that holds the photographs alone, and the masks as masks."
            )
        return folders if not reserved and all(folder and "/" not in folder for folder in folders) else None


def match(wanted: Sequence[str], offered: Sequence[str], where: Path, what: str, count: int) -> list[list[int]]:
    """For each wanted name, the positions in `offered` that bear it. Only the first `count` names must have any.

    The same spelling wins. Otherwise extensions, case, leading zeros and leading folders do not count, as long as
    that leaves one answer.
    """
    positions = defaultdict(list)
    for position, name in enumerate(offered):
        positions[name].append(position)
    by_stem, by_last = defaultdict(list), defaultdict(list)
    for name in positions:
        by_stem[_stem(name)].append(name)
        by_last[_loose(name)[-1]].append(name)

    def candidates(name: str) -> list[str]:
        if name in positions:
            return [name]
        parts = _loose(name)
        return by_stem.get(_stem(name)) or [
            other
            for other in by_last.get(parts[-1], [])
            if all(a == b for a, b in zip(parts[::-1], _loose(other)[::-1], strict=False))
        ]

    found = [candidates(name) for name in wanted]
    if missing := [name for name, names in zip(wanted[:count], found, strict=False) if not names]:
        raise Error(
            f"{where} has no {what} for {listing(missing, most=4)}. They are matched by name, and it has "
            f"{listing(positions, most=3)}. Add what is missing, or remove those samples."
        )
    claims = Counter(name for names in found for name in names)
    for name, names in zip(wanted[:count], found, strict=False):
        if len(names) > 1:
            raise Error(f"In {where}, {listing(names)} could each be the {what} of {name!r}. Keep one of them.")
        if claims[names[0]] > 1:
            rivals = listing((other for other, its in zip(wanted, found, strict=True) if names[0] in its), "or")
            raise Error(f"In {where}, {names[0]!r} could be the {what} of {rivals}. Name each one in full.")
    return [positions[names[0]] if len(names) == 1 else [] for names in found]


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _unreadable(error: OSError) -> None:
    raise Error(f"Cannot read {error.filename}: {error.strerror}.")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(PICTURES) else name


def _loose(name: str) -> list[str]:
    *folders, last = unicodedata.normalize("NFC", _stem(name)).casefold().replace("\\", "/").split("/")
    last = re.sub(r"[-_.](mask|seg|segmentation)$", "", _stem(last))
    return [*(folder for folder in folders if folder != "."), re.sub(r"^0*(\d+)(\.0+)?$", r"\1", last)]
