"""The chosen layers' features over the whole data set, from one forward pass that all metrics share."""

import itertools
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from kq.data import Batch, Samples
from kq.errors import Error
from kq.model import Model
from kq.signature import DECODER_IDS

CHUNK_BYTES = 64 * 2**20
BATCHES_A_THREAD = 32  # whose results may wait in memory
T = TypeVar("T")


class Stored:
    """An array on disk. `stored[indices]` reads some samples, so memory stays flat in their number."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._file = tempfile.TemporaryFile(prefix="kq-")  # noqa: SIM115 - gone even after a kill
        weakref.finalize(self, self._file.close)
        self._writing = threading.Lock()
        self._sample_bytes = 4 * int(np.prod(shape[1:]))
        self._file.truncate(shape[0] * self._sample_bytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> np.ndarray:
        # A map that stayed open would count every page ever read as this process's memory.
        mapped = np.asarray(np.memmap(self._file, np.float32, "r", shape=self.shape))
        return np.require(mapped[indices], requirements=["OWNDATA", "WRITEABLE"])

    def chunks(self, indices: Sequence[int] | np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The samples in pieces that fit in memory: their indices and their features."""
        chosen = np.arange(len(self)) if indices is None else np.asarray(indices)
        size = max(1, CHUNK_BYTES // self._sample_bytes)
        return ((part, self[part]) for part in np.split(chosen, range(size, len(chosen), size)))

    def write(self, indices: Sequence[int], values: np.ndarray) -> None:
        padding = [(0, 0), *((0, full - size) for full, size in zip(self.shape[1:], values.shape[1:], strict=True))]
        values = np.ascontiguousarray(
            values if values.shape[1:] == self.shape[1:] else np.pad(values, padding), np.float32
        )
        runs = [*np.flatnonzero(np.diff(indices, prepend=-2) != 1), len(indices)]  # of consecutive samples
        try:
            with self._writing:
                for start, end in itertools.pairwise(runs):
                    self._file.seek(indices[start] * self._sample_bytes)
                    self._file.write(values[start:end].data)
                self._file.flush()
        except OSError as error:
            size = len(self) * self._sample_bytes / 2**30
            raise Error(
                f"A layer's {size:.1f} GB of features do not fit in {tempfile.gettempdir()}. Set TMPDIR."
            ) from error


class Features:
    """Every sample's features, with their channels on axis 1 and zeros at padding.

    One pass computes all the chosen layers, and any other is computed on request. With `needs=["features"]`,
    `features[layer]` is a `kq.Stored` of the full values.
    """

    def __init__(self, model: Model, data: Samples, layers: list[str], *, keep: bool) -> None:
        self.model, self._data, self._keep = model, data, keep
        self.layers = list(layers)
        self._stored: dict[str, Stored] = {}
        self._pooled: dict[str, np.ndarray] = {}
        self._totals: dict[str, np.ndarray] = {}  # the count, sum and sum of squares of each channel
        self._lock, self._making_room = threading.Lock(), threading.Lock()

    def __getitem__(self, layer: str) -> Stored:
        """A layer's features in full: (samples, channels, *positions)."""
        if not self._keep:
            raise Error("A metric that reads features in full must declare needs=['features'].")
        self._gather([layer])
        return self._stored[layer]

    def pooled(self, layer: str) -> np.ndarray:
        """Each channel's mean over the positions: (samples, channels)."""
        self._gather([layer])
        return self._pooled[layer]

    def spread(self, layer: str) -> np.ndarray:
        """Each channel's standard deviation over all samples and positions."""
        self._gather([layer])
        count, total, squares = self._totals[layer]
        variance = squares / count - (total / count) ** 2
        return np.sqrt(np.where(variance > 1e-12 * squares / count, variance, 0))  # the rest is float32's rounding

    def require_finite(self, *layers: str) -> None:
        """Raise `kq.Error` if these layers hold NaN or an infinity."""
        self._gather(layers)
        for layer in layers:
            if not np.isfinite(self._pooled[layer]).all():
                raise Error(f"The features of {layer!r} are not finite. Check the inputs' preprocessing.")

    def alongside(self, read: Callable[[Batch], Iterable[T]]) -> list[T]:
        """What `read` finds for each sample of each batch. As the first use, it spares a reading of the data."""
        found = self._gather([], read)
        return [found[i] for i in range(len(self._data))]

    def of(self, indices: Sequence[int] | np.ndarray) -> dict[str, Stored]:
        """The chosen layers in full for some samples, from a pass of their own. Only they take room on disk."""
        stored: dict[str, Stored] = {}
        places = {int(index): place for place, index in enumerate(indices)}

        def store(batch: Batch) -> None:
            for name, values, _ in self._run(batch, self.layers):
                with self._making_room:
                    if name not in stored:
                        stored[name] = Stored((len(places), *self._widest(name, values)))
                stored[name].write([places[index] for index in batch.indices], values)

        list(self._map(store, places))
        return stored

    def _gather(self, wanted: Iterable[str], read: Callable[[Batch], Iterable[T]] | None = None) -> dict[int, T]:
        count = len(self._data)
        found: dict[int, T] = {}

        def store(batch: Batch) -> dict[str, np.ndarray]:
            if read:
                found.update(zip(batch.indices, read(batch), strict=True))
            own = {}
            for name, values, real in self._run(batch, missing):
                with self._making_room:
                    if name not in self._pooled:
                        if self._keep:
                            self._stored[name] = Stored((count, *self._widest(name, values)))
                        self._pooled[name] = np.empty((count, values.shape[1]), np.float32)
                if self._keep:
                    self._stored[name].write(batch.indices, values)
                sums = _sums(values, real)
                self._pooled[name][batch.indices], own[name] = sums[1] / sums[0], sums.sum(axis=1)
            return own

        with self._lock:
            missing = [name for name in dict.fromkeys([*self.layers, *wanted]) if name not in self._totals]
            totals: dict[str, Any] = dict.fromkeys(missing, 0)
            for own in self._map(store, range(count)) if missing or read else ():
                totals = {name: totals[name] + own[name] for name in missing}
            self._totals |= totals
        return found

    def _map(self, function: Callable[[Batch], T], indices: Iterable[int]) -> Iterator[T]:
        """Each thread reads its own batches. Where lengths differ, the longest go first and alone, to set sizes."""
        model, data = self.model, self._data
        longest_first = sorted(indices, key=data.shapes.__getitem__, reverse=True)
        groups = data.groups(model.batch_size(data.batch(longest_first[:1]).inputs), longest_first)
        if data.shapes[longest_first[0]] != data.shapes[longest_first[-1]]:
            yield function(data.batch(groups.pop(0)))
        step = BATCHES_A_THREAD * model.device.threads
        for start in range(0, len(groups), step):
            yield from model.device.map(lambda group: function(data.batch(group)), groups[start : start + step])

    def _widest(self, name: str, values: np.ndarray) -> tuple[int, ...]:
        """The shape of the longest sample's features. A decoder's longest text may belong to any source."""
        model, layer = self.model, self.model.layer(name)
        if not layer.written:
            return values.shape[1:]
        batches = self._data.batches(model.batch_size(self._data.batch([0]).inputs))
        length = max(model.feeds(batch.inputs)[DECODER_IDS].shape[1] for batch in batches)
        sizes = [length if axis in layer.written else 1 for axis in range(len(layer.shape))]
        return tuple(map(max, layer.channels_first(np.empty(sizes, bool)).shape[1:], values.shape[1:]))

    def _run(self, batch: Batch, layers: list[str]) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
        """Each layer's name, its features and its real positions."""
        for name, values in self.model.activations(batch.inputs, layers).items() if layers else ():
            layer, real = self.model.layer(name), self.model.real_positions(batch.inputs, name)
            if real is not None:
                values, real = values * real, layer.channels_first(np.broadcast_to(real, values.shape))
            yield name, layer.channels_first(values), real


def _sums(values: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """The count, sum and sum of squares of the real positions: (3, samples, channels)."""
    flat = values.reshape(*values.shape[:2], -1)
    count = np.full(flat.shape[:2], flat.shape[2]) if real is None else real.reshape(flat.shape).sum(axis=2)
    return np.stack([count, flat.sum(axis=2, dtype=float), np.einsum("ncp,ncp->nc", flat, flat, dtype=float)])
