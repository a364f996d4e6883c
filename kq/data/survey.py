"""The one pass that checks every sample, and gathers what only the whole set can tell."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from kq.data import hashes, tokens
from kq.data.arrays import scattered
from kq.data.scales import Moments, Scales
from kq.data.sequences import Padder, length_of
from kq.data.sources import Pictures, Sample, Source
from kq.errors import Error, listing
from kq.runtime import cores

WORTH_A_THREAD = 50_000  # numbers in a sample
BLOCK = 2**20  # numbers that are read at once, where the samples are uniform
BLOCKS_FOR_SCALE = 64


class _Facts(NamedTuple):
    """What the survey keeps of one sample."""

    width: int  # of a sequence, with the padding that it came with
    shape: tuple
    layout: list[tuple[int, ...]]
    remarks: list[str]
    content: np.ndarray


class Survey:
    """Of the source's `rows`, which bear these ids. The scales come from a part of the set that no limit changes."""

    shapes: list[tuple]
    kinds: np.ndarray  # a number for each sample, which is the same where the shapes are
    contents: np.ndarray  # each sample's hash

    def __init__(self, source: Source, rows: np.ndarray, ids: list[str], padder: Padder | None, threads: int) -> None:
        self._source, self._rows, self._ids, self._padder, self._threads = source, rows, ids, padder, threads
        self._main, self.scales = source.main, Scales(source.main)
        self._moments: dict[int, Moments | None] = {}
        self.notes: list[str] = []
        for found in filter(None, self._in_blocks() if source.is_uniform else self._one_by_one()):
            self.scales.add(*found)

    def _in_blocks(self) -> list[Moments]:
        source, first = self._source, self._examine(0)
        step = max(1, BLOCK // math.prod(first.layout[0]))
        hashed = max(1, BLOCK // sum(map(math.prod, first.layout)))  # the scales read the main input alone

        def contents(start: int) -> np.ndarray:
            try:
                block = source.block(rows := self._rows[start : start + hashed])
            except Error:
                list(map(self._examine, range(start, start + len(rows))))  # to name the sample
                raise
            return hashes.of_rows(_contents(block))

        def moments(block: int) -> Moments:
            return self.scales.moments(source.values(slice(block * step, (block + 1) * step)))

        self.shapes, self.kinds = [first.shape] * len(self._rows), np.zeros(len(self._rows), int)
        self.contents = np.concatenate(cores.share(contents, range(0, len(self._rows), hashed), self._threads))
        return cores.share(moments, scattered(-(-len(source) // step), BLOCKS_FOR_SCALE), self._threads)

    def _one_by_one(self) -> Iterator[Moments | None]:
        if not self._main.is_token_ids:
            self._moments = dict.fromkeys(scattered(len(self._source), self._source.for_scale))
        self._check()
        return self._all_moments()

    def _check(self) -> None:
        self.shapes, contents = [], []
        ids, widest, remarks = self._ids, 0, defaultdict(list)
        layouts: dict[tuple, tuple[int, list[tuple[int, ...]]]] = {}
        for i, facts in enumerate(self._examined()):
            first, expected = layouts.setdefault(facts.shape, (i, facts.layout))
            if facts.layout != expected:
                sized = "Add a size to the preprocessing, as in 'unit:224'."
                raise Error(
                    f"Sample {ids[i]!r} has the shape {facts.layout}, but {ids[first]!r} has {expected}. "
                    + (sized if isinstance(self._source, Pictures) else "Bring all samples to one size.")
                )
            self.shapes.append(facts.shape)
            contents.append(facts.content)
            widest = max(widest, facts.width)
            for remark in facts.remarks:
                remarks[remark].append(ids[i])
        self.contents = np.concatenate(contents)
        if self._padder:
            self.shapes = [(length,) for length in self._padder.lengths([n for (n,) in self.shapes], widest)]
        self.kinds = pd.Series(self.shapes).factorize()[0]
        self.notes = [f"{what}: {len(some)} of {len(ids)} ({listing(some, most=3)})." for what, some in remarks.items()]

    def _examined(self) -> Iterator[_Facts]:
        """In order, and in waves, so that a fault stops the pass soon."""
        yield (first := self._examine(0))
        large = isinstance(self._source, Pictures) or math.prod(first.layout[0]) >= WORTH_A_THREAD
        each = cores.pool("survey", self._threads).map if large and self._threads > 1 else map
        for start in range(1, len(self._rows), wave := 16 * self._threads):
            yield from each(self._examine, range(start, min(start + wave, len(self._rows))))

    def _examine(self, i: int) -> _Facts:
        with naming(self._ids[i]):
            sample = self._source.sample(row := int(self._rows[i]))
            width = length_of(sample, self._main) if self._padder else 0
            sample, shape = self._trimmed(sample)
        if row in self._moments:  # which spares reading it again
            self._moments[row] = self._moments_of(sample)
        layout = [array.shape for array in sample.inputs.values()]
        content = hashes.of_rows({name: array[None] for name, array in _contents(sample).items()})
        return _Facts(width, shape, layout, sorted(sample.remarks), content)

    def _trimmed(self, sample: Sample) -> tuple[Sample, tuple]:
        """A sample without padding at its end, and its shape: its length if it is a sequence."""
        if "token" not in self._main.axes:
            return sample, sample.inputs[self._main.name].shape if self._source.keeps_shapes else ()
        length = self._padder.needed(sample) if self._padder else length_of(sample, self._main)
        if self._main.is_token_ids and length > tokens.MAX_TOKENS:
            raise Error(f"It is longer than the limit of {tokens.MAX_TOKENS:,} tokens. Split or shorten it.")
        return self._padder.pad(sample, length) if self._padder else sample, (length,)

    def _moments_of(self, sample: Sample) -> Moments:
        return self.scales.moments(
            (self._padder.real(sample) if self._padder else sample.inputs[self._main.name])[None]
        )

    def _all_moments(self) -> Iterator[Moments | None]:
        bare = copy.copy(self._source)
        bare.maps = {}

        def moments(row: int) -> Moments | None:
            with suppress(Error):  # a damaged sample matters only if it is in use
                return self._moments[row] or self._moments_of(self._trimmed(bare.sample(row))[0])
            return None

        threaded = isinstance(bare, Pictures) and self._threads > 1
        return (cores.pool("survey", self._threads).map if threaded else map)(moments, self._moments)


def _contents(sample: Sample) -> dict[str, np.ndarray]:
    """An input may be named like a kind of map."""
    return {f"input {name}": array for name, array in sample.inputs.items()} | sample.maps


@contextmanager
def naming(sample: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"Sample {sample!r}: {error}") from error.__cause__
