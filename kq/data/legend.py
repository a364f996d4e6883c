"""What the values in a set of masks or concept maps mean."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kq.data.arrays import Rows
from kq.data.masks import load_map
from kq.errors import Error

DECIDING_MAPS = 1000  # read whatever the limit, so that the limit changes no sample's map


@dataclass(frozen=True)
class Legend:
    kind: str
    ignored: tuple[int, ...] = ()  # besides negative values
    background: int = 0  # a mask is foreground above this

    @classmethod
    def read(cls, maps: Rows, kind: str, ids: list[str]) -> Self:
        """From the first maps. Those of further samples in use may add values, but not change the meaning of any."""
        seen = set().union(*(_values(maps[i], kind) for i in range(min(len(maps), DECIDING_MAPS))))
        for i in range(DECIDING_MAPS, len(ids)):
            if new := _values(maps[i], kind) - seen:
                old = np.array(sorted(seen), int)
                if (cls.of(seen, kind).decode(old) != cls.of(seen | new, kind).decode(old)).any():
                    raise Error(
                        f"Sample {ids[i]!r} has the value {max(new)} in its {kind}, which changes the meaning of those "
                        "before it. Save them all one way, or give arrays with 0 for nothing and -1 to ignore."
                    )
                seen |= new
        if kind == "masks" and seen == {1, 2, 3}:
            raise Error(
                "The masks hold 1, 2 and 3 but no 0, like a trimap. Save them with 0 for background, 1 for foreground."
            )
        return cls.of(seen, kind)

    @classmethod
    def of(cls, values: set[int], kind: str) -> Self:
        white = 255 if max(values, default=0) <= 255 else 65535
        middle, between = white // 2, {value for value in values if 0 < value < white}
        # Smoothed edges come close to white, and a matting trimap has one middle grey; class numbers do neither.
        smoothed = max(between, default=0) > white * 7 / 8
        matte = bool(between) and white in values and between <= {middle, middle + 1}
        if kind == "masks" and (smoothed or matte) and max(values) <= white:
            return cls(kind, (middle, middle + 1), middle)
        return cls(kind, (white,) if between and max(values) == white else ())

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Concepts keep their numbers, and masks become 0 and 1. What is ignored is -1."""
        ignored = (values < 0) | np.isin(values, self.ignored)
        if self.kind == "concepts":
            return np.where(ignored, -1, values.astype(np.int32))
        return np.where(ignored, np.int8(-1), values > self.background)


def _values(entry: Any, kind: str) -> set[int]:
    try:
        return set(np.unique(load_map(entry, kind, ())[0]).tolist())
    except Error:  # boxes have no values, and a missing or damaged map matters only if its sample is in use
        return set()
