"""Arrays from any framework, file or loader, checked against the inputs of a model."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kq.errors import Error
from kq.signature import Input, as_array

MAX_HELD_BYTES = 8 * 10**9  # of an .npz file or a loader, which are read whole
MAX_SIDE = 4096  # of the picture that enters the model


class Rows(Protocol):
    """Anything with one entry a sample."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...


class Mapped:
    """A .npy file, mapped afresh at each access, so that no page stays resident and only the path is pickled."""

    def __init__(self, path: Path) -> None:
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, OSError, EOFError) as error:
            raise _unreadable(path, error) from None
        if not array.ndim:
            raise Error(f"{path} holds a single number. Save an array with one row a sample.")
        self.path, self.shape, self.dtype = path.resolve(), array.shape, array.dtype
        self._layout = (array.dtype, "r", array.offset, array.shape, "C" if array.flags.c_contiguous else "F")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.memmap(self.path, *self._layout)[index])  # type: ignore[call-overload]


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as packed:
            check_held(sum(member.file_size for member in packed.infolist()), str(path))
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise _unreadable(path, error) from None


def as_rows(value: Any, what: str) -> Rows:
    """One array, or a list of arrays where the samples differ in length."""
    if isinstance(value, Mapped):
        return value
    if isinstance(value, list | tuple) and value and hasattr(value[0], "__len__"):
        return [as_array(row, what) for row in value]
    array = as_array(value, what)
    if array.dtype == object and array.ndim:  # as pandas gives for columns of mixed types
        array = as_array(array.tolist(), what)
    if not array.ndim:
        raise Error(f"The {what} must be an array with one row a sample, not {type(value).__name__}.")
    return array


def shape_of(rows: Rows) -> tuple[int, ...]:
    return tuple(getattr(rows, "shape", None) or (len(rows), *np.shape(rows[0])))


def scattered(total: int, most: int) -> list[int]:
    """Up to `most` positions from all over a set, which depend only on its size."""
    return sorted(np.random.default_rng(0).choice(total, min(total, most), replace=False).tolist())


def fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(size in (None, n) for n, size in zip(shape, wanted, strict=True))


def conform(sample: np.ndarray, spec: Input, takes_nan: bool = False) -> np.ndarray:
    """One sample in the type that the model takes. Its shape must be right already."""
    if not fits(sample.shape, spec.shape[1:]):
        raise Error(
            f"A sample has the shape {sample.shape}, but the model's input {spec.name!r} takes {describe(spec)}. "
            + _remedy(sample.shape, spec)
        )
    if spec.is_image:
        check_pixels(sample.shape)
    return converted(sample, spec, takes_nan)


def converted(values: np.ndarray, spec: Input, takes_nan: bool = False) -> np.ndarray:
    """Any number of samples in the type that the model takes."""
    if values.dtype.kind not in "biuf":
        raise Error(f"The input {spec.name!r} holds {values.dtype.name} values. Give real numbers.")
    if np.isinf(values).any() if takes_nan else not np.isfinite(values).all():
        raise Error(f"The input {spec.name!r} holds NaN or infinity. Replace those values, or remove the sample.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(spec.dtype, copy=False)
    if cast is not values and not (~np.isinf(cast) if spec.dtype.kind == "f" else cast == values).all():
        raise Error(
            f"The model's input {spec.name!r} is {spec.dtype.name}, which cannot hold these {values.dtype.name} values "
            f"({values.min():g} to {values.max():g}). Give them as the model takes them."
        )
    return cast


def check_pixels(shape: Sequence[int], most: int = MAX_SIDE**2) -> None:
    """Refuse too large a picture, in whichever layout."""
    if math.prod(sorted(shape)[-2:]) > most:
        limit = f"{MAX_SIDE} x {MAX_SIDE} pixels" if most == MAX_SIDE**2 else f"{most // 10**6} megapixels"
        raise Error(f"A sample of the shape {tuple(shape)} is above the limit of {limit}. Scale it down.")


def describe(spec: Input) -> str:
    if spec.axes[1:] == ("channel",):
        return f"{spec.shape[1]} columns"
    sizes = ", ".join("any" if size is None else str(size) for size in spec.shape[1:])
    return f"({sizes}), as ({', '.join(spec.axes[1:])}), after the batch axis"


def check_held(size: int, what: str) -> None:
    if size > MAX_HELD_BYTES:
        raise Error(
            f"{what} is read into memory, and its {size / 1e9:.1f} GB pass the limit of {MAX_HELD_BYTES / 1e9:g} GB. "
            "Take fewer samples, or give a .npy file or a folder of pictures, which are read a sample at a time."
        )


def _remedy(shape: tuple[int, ...], spec: Input) -> str:
    wanted = spec.shape[1:]
    axes = list(range(1, len(shape) + 1))
    for order, place in ((axes[-1:] + axes[:-1], "first"), (axes[1:] + axes[:1], "last")):
        if fits([shape[axis - 1] for axis in order], wanted):
            return f"The layout differs: the model has its channels {place}. Pass x.transpose{(0, *order)}."
    for axis in range(len(wanted)):
        if fits((*shape[:axis], 1, *shape[axis:]), wanted):
            return f"An axis of size 1 is missing. Pass np.expand_dims(x, {axis + 1})."
    return "Give arrays exactly as the model takes them, samples first."


def _unreadable(path: Path, error: Exception) -> Error:
    return Error(f"Cannot read {path} ({error}). Save plain numeric arrays with numpy; pickled objects are not loaded.")
