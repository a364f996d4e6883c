"""What the values in a set of masks or concept maps mean."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kq.data.arrays import Rows, scattered
from kq.data.masks import load_map
from kq.errors import Error, listing

CODINGS = {
    "nonzero": "all but 0 is foreground",
    "void": "255 is undecided, and the other values but 0 are foreground",
    "shades": "what is lighter than the middle is foreground",
    "trimap": "1 is foreground, 2 background and 3 undecided",
}
DECIDING_MAPS = 1000  # read whatever the limit, so that the limit changes no sample's map
ONLY_VOID = 0.1  # the share of masks that may show nothing but undecided pixels

Counts = dict[int, int]  # how many pixels of a map have each value


@dataclass(frozen=True)
class Legend:
    kind: str
    coding: str
    white: int = 255

    @classmethod
    def read(cls, maps: Rows, kind: str, rows: np.ndarray, coding: str | None) -> Self:
        """From a fixed part of the set. The other `rows` in use may add values, but not change the meaning of any."""
        deciding = scattered(len(maps), DECIDING_MAPS)
        counts = [_counts(maps[i], kind) for i in deciding]
        first, old = cls.of(counts, kind, coding), np.array(sorted(set().union(*counts)), int)
        whole = cls.of(counts + [_counts(maps[i], kind) for i in np.setdiff1d(rows, deciding)], kind, coding)
        if (first.decode(old) != whole.decode(old)).any():
            raise _in_doubt(kind, "hold a few values that change the meaning of the others")
        return whole

    @classmethod
    def of(cls, maps: list[Counts], kind: str, coding: str | None) -> Self:
        values = set().union(*maps)
        white = 255 if max(values, default=0) <= 255 else 65535
        if kind == "concepts":
            return cls(kind, "void" if max(values, default=0) == white and values - {0, white} else "nonzero", white)
        return cls(kind, coding or _coding(maps, values, white), white)

    @property
    def notes(self) -> list[str]:
        unusual = self.coding in ("shades", "trimap")
        return [f"The masks were read as {self.coding!r}: {CODINGS[self.coding]}."] if unusual else []

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Concepts keep their numbers, and masks become 0 and 1. What is ignored is -1."""
        middle = self.white // 2
        undecided = {"void": [self.white], "shades": [middle, middle + 1], "trimap": [0, 3]}.get(self.coding, [])
        ignored = (values < 0) | np.isin(values, undecided)
        if self.kind == "concepts":
            return np.where(ignored, -1, values.astype(np.int32))
        lit = values == 1 if self.coding == "trimap" else values > middle * (self.coding == "shades")
        return np.where(ignored, np.int8(-1), lit)


def _coding(maps: list[Counts], values: set[int], white: int) -> str:
    """The one coding that suits every mask."""
    middle, maps = white // 2, [counts for counts in maps if max(counts, default=0) > 0]
    if any(set(counts) == {1, 2, 3} for counts in maps) and not any({0, 2} <= set(counts) for counts in maps):
        if values != {1, 2, 3}:
            raise _in_doubt("masks", "are trimaps of 1, 2 and 3 in part only")
        return "trimap"
    lit = [counts for counts in maps if white in counts]
    greys = [sum(n for value, n in counts.items() if 0 < value < white) for counts in lit]
    # Unlike classes, smoothed edges come close to white, a matte has one middle grey, and stray pixels are few.
    between = {value for counts in maps if max(counts) > middle for value in counts if 0 < value < white}
    smoothed = max(between, default=0) > white * 7 / 8 and len(between) > 1
    few = all(100 * grey < counts[white] for grey, counts in zip(greys, lit, strict=True))
    if max(values, default=0) <= white and (smoothed or (any(greys) and (few or between <= {middle, middle + 1}))):
        if any(max(counts) < middle for counts in maps):
            raise _in_doubt("masks", "are black and white in part, and in part dark all over")
        return "shades"
    if any(greys) and greys.count(0) > ONLY_VOID * len(lit):
        raise _in_doubt("masks", f"have {white} alone in some files, and beside other values in others")
    if len(values) in (2, 3) and min(values) > 0:
        raise _in_doubt("masks", f"hold {listing(sorted(values), most=4)}, but no 0 for the background")
    plain = {value for counts in maps if 0 in counts for value in counts}
    odd = (counts for counts in maps if 0 not in counts and len(counts) > 1)
    if plain and plain <= {0, 1, white} and any(set(counts) - {1, white} for counts in odd):
        raise _in_doubt("masks", "have 0 for the background in some files, and other values in its place in others")
    return "void" if any(greys) else "nonzero"


def _in_doubt(kind: str, why: str) -> Error:
    choices = "; ".join(f"{name!r}, where {meaning}" for name, meaning in CODINGS.items())
    option = f", or set mask_coding= (--mask-coding) to {choices}" if kind == "masks" else ""
    return Error(f"The {kind} {why}. Save them all one way{option}.")


def _counts(entry: Any, kind: str) -> Counts:
    try:
        values, counts = np.unique(load_map(entry, kind, ())[0], return_counts=True)
    except Error:  # drawn maps have no coding, and a missing or damaged map matters only if its sample is in use
        return {}
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
