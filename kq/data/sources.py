"""The three kinds of data (arrays, sentences and pictures), each giving its samples as a model takes them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from kq.data import preprocess, tokens
from kq.data.arrays import Rows, conform, converted, describe
from kq.data.categories import Feature
from kq.data.masks import Boxes, load_map
from kq.data.pictures import from_pixels, open_picture, turn
from kq.errors import Error, listing
from kq.signature import ADDED_TO_PADDING, PADDING_MASK, PIXEL_MASK, Padding, Signature, is_decoders

_LONGEST_TOKEN = 100  # characters; text beyond this many a token would be cut off anyway


@dataclass
class Sample:
    """One sample, without a batch axis. Its "masks" and "concepts" still have the values that they were saved with."""

    inputs: dict[str, np.ndarray]
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    remarks: set[str] = field(default_factory=set)

    @classmethod
    def stacked(cls, samples: Sequence[Self]) -> Self:
        """Several as one, whose arrays have a batch axis."""
        return cls(_stacked([x.inputs for x in samples]), _stacked([x.maps for x in samples]))


class Source:
    pad_id = 0
    for_scale = 4096  # how many samples set the scale, where they are read one by one
    keeps_shapes = False  # whether pictures may differ in size
    is_uniform = False  # whether all samples have one shape and no padding, so that `block` reads many at once
    features: tuple[Feature, ...] = ()  # a sheet's input columns
    choice: preprocess.Choice | None = None  # how the user asked for pictures to be prepared

    def __init__(self, maps: dict[str, Rows], signature: Signature) -> None:
        self.maps, self.signature, self.main = maps, signature, signature.inputs[0]

    def __len__(self) -> int:
        raise NotImplementedError

    def sample(self, i: int) -> Sample:
        raise NotImplementedError

    def block(self, rows: np.ndarray) -> Sample:
        """Some of a uniform source's samples, stacked."""
        raise NotImplementedError

    def values(self, rows: slice) -> np.ndarray:
        """A uniform source's main input, as it was given."""
        raise NotImplementedError

    def is_cut(self, i: int) -> bool:
        """Whether a recording is longer than the model hears."""
        return False

    def picture(self, i: int) -> np.ndarray:
        """The input, stretched to 0-255, as (height, width, 1 or 3)."""
        values = self.sample(i).inputs[self.main.name].astype(np.float64)
        spatial = [axis - 1 for axis, role in enumerate(self.main.axes) if role == "spatial"]
        values = np.moveaxis(values, spatial, (0, 1))
        values = values.reshape(*values.shape[:2], -1)
        values = values if values.shape[-1] == 3 else values.mean(axis=-1, keepdims=True)
        return np.rint((values - values.min()) * 255 / (np.ptp(values) or 1))

    def _main_input(self, given: dict[str, np.ndarray]) -> np.ndarray:
        main = conform(given[self.main.name], self.main, self.signature.takes_nan)
        padding = self.signature.padding
        pads_so = padding and padding.input == self.main.name and padding.value < 0
        if self.main.is_token_ids and not pads_so and (main < 0).any():
            raise Error(f"The input {self.main.name!r} holds negative token ids. Give those of the model's tokenizer.")
        if not main.size:
            raise Error("The sample is empty. Remove it.")
        return main

    def _conformed(self, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._completed(self._main_input(given), given)

    def _completed(self, main: np.ndarray, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs = {self.main.name: main}
        for spec in self.signature.inputs[1:]:
            if spec.name in given:
                inputs[spec.name] = conform(given[spec.name], spec)
            elif spec.name == PIXEL_MASK:
                sides = [n for n, role in zip(main.shape, self.main.axes[1:], strict=True) if role == "spatial"]
                inputs[spec.name] = np.ones(
                    [fixed or n for fixed, n in zip(spec.shape[1:], sides, strict=True)], spec.dtype
                )
            elif not is_decoders(spec.name):
                inputs[spec.name] = conform(tokens.COMPANIONS[spec.name](len(main)), spec)
        return inputs

    def _require_only(self, fillable: Sequence[str], what: str) -> None:
        fillable = [
            *fillable,
            *(x.name for x in self.signature.inputs if self.signature.card.decoder and is_decoders(x.name)),
        ]
        if others := [spec.name for spec in self.signature.inputs[1:] if spec.name not in fillable]:
            raise Error(f"The model also takes {listing(others)}, which {what} do not give. Pass a dict of arrays.")


class Arrays(Source):
    def __init__(self, columns: dict[str, Rows], maps: dict[str, Rows], signature: Signature) -> None:
        super().__init__(maps, signature)
        self.columns = columns
        are_whole = all(hasattr(columns.get(spec.name), "shape") for spec in signature.inputs)
        self.is_uniform = are_whole and not (signature.padding or self.main.is_token_ids)
        if self.main.is_token_ids and (padding := signature.padding):
            self.pad_id = signature.card.tokenizer.pad_id if signature.card.tokenizer else self._own_pad_id(padding)

    def __len__(self) -> int:
        return len(self.columns[self.main.name])

    def block(self, rows: np.ndarray) -> Sample:
        inputs = {
            x.name: converted(self.columns[x.name][rows], x, x is self.main and self.signature.takes_nan)
            for x in self.signature.inputs
        }
        shape = inputs[self.main.name].shape[1:]
        return Sample(inputs, _stacked([self._maps_of(row, shape) for row in rows.tolist()]) if self.maps else {})

    def values(self, rows: slice) -> np.ndarray:
        return self.columns[self.main.name][rows]

    def sample(self, i: int) -> Sample:
        given, remarks = {name: np.asarray(rows[i]) for name, rows in self.columns.items()}, set()
        if (padding := self.signature.padding) and padding.input not in given:
            ids = self._main_input(given)
            real = np.arange(len(ids)) < tokens.unpadded_length(ids, self.signature.card.tokenizer)
            given[padding.input] = padding.marks(real)
            remarks = set() if real.all() else {f"Samples end with the id {self.pad_id}, which was taken as padding"}
        elif padding and padding.value == ADDED_TO_PADDING:  # often given as -inf
            given[padding.input] = np.maximum(given[padding.input], np.float32(padding.value))
        inputs = self._conformed(given)
        return Sample(inputs, self._maps_of(i, inputs[self.main.name].shape), remarks)

    def _maps_of(self, i: int, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        units = tuple(n for n, role in zip(shape, self.main.axes[1:], strict=True) if role != "channel") or shape
        maps = {kind: load_map(rows[i], kind, units)[0] for kind, rows in self.maps.items()}
        for kind, values in maps.items():
            if values.shape != units:
                raise Error(f"The {kind} have the shape {values.shape} a sample, but the input needs {units}.")
        return maps

    def _own_pad_id(self, padding: Padding) -> int:
        """The id with which the user padded. Some models find the end of a sentence by it, not by the mask."""
        for i in range(len(self.columns.get(padding.input, ()))):
            with suppress(ValueError, TypeError, IndexError):  # the survey names what is wrong with a sample
                given = {name: np.asarray(self.columns[name][i]) for name in (self.main.name, padding.input)}
                ids, real = given[self.main.name], padding.real(given)
                if ids.dtype.kind in "iu" and not real.all():
                    return int(ids[~real][0])
        return 0


class Sentences(Source):
    def __init__(self, sentences: Rows, maps: dict[str, Rows], signature: Signature) -> None:
        super().__init__(maps, signature)
        if not self.main.is_token_ids:
            raise Error(
                f"The data is text, but the model's input {self.main.name!r} takes {describe(self.main)}. "
                "Give arrays, or read files with Dataset.read."
            )
        if signature.card.tokenizer is None:
            raise Error("The model carries no tokenizer. Name one with tokenizer=, or give token ids as arrays.")
        masks = [PADDING_MASK, *([signature.padding.input] if signature.padding else [])]
        self._require_only([*masks, *tokens.COMPANIONS], "sentences")
        self.sentences, self.tokenizer = sentences, signature.card.tokenizer
        by_id = signature.padding and signature.padding.input == self.main.name
        self.pad_id = int(signature.padding.value) if signature.padding and by_id else self.tokenizer.pad_id
        self.longest = min(self.tokenizer.max_length, self.main.shape[1] or tokens.MAX_TOKENS + 1)
        tokens.load_tokenizer(self.tokenizer, self.longest)

    def __len__(self) -> int:
        return len(self.sentences)

    def sample(self, i: int) -> Sample:
        entry, room = self.sentences[i], self.longest * _LONGEST_TOKEN
        texts = [text.strip() for text in (entry if isinstance(entry, tuple) else [entry])]
        encoding = tokens.load_tokenizer(self.tokenizer, self.longest).encode(*(text[:room] for text in texts))
        real = len(encoding.ids)
        if not real:
            raise Error("The sentence is empty, and gives the model no token. Remove it.")
        length = self.main.shape[1] or real
        given = {self.main.name: tokens.resized(np.array(encoding.ids), 0, length, self.pad_id)}
        given["token_type_ids"] = tokens.resized(np.array(encoding.type_ids), 0, length, 0)
        if (padding := self.signature.padding) and padding.input != self.main.name:
            given[padding.input] = padding.marks(np.arange(length) < real)
        sample = Sample(self._conformed({PADDING_MASK: np.arange(length) < real} | given))
        remarks = {
            f"Sentences were truncated to the model's {self.longest} tokens": encoding.overflowing
            or max(map(len, texts)) > room,
            "Empty sentences hold only special tokens": not all(texts),
            "The model has a fixed length and takes no attention_mask, so padding counts as input": (
                real < length and not self.signature.padding
            ),
        }
        sample.remarks = {remark for remark, holds in remarks.items() if holds}
        for kind, rows in self.maps.items():
            values, _ = load_map(rows[i], kind, (real,))
            if values.ndim != 1 or len(values) < real:
                raise Error(f"The {kind} need a value for each of the {real} tokens, special ones included.")
            sample.maps[kind] = tokens.resized(values[:real].astype(np.int32), 0, length, -1)
        return sample


class Pictures(Source):
    for_scale = 100

    def __init__(
        self, pictures: Rows, choice: Any, maps: dict[str, Rows], signature: Signature, white: int = 255
    ) -> None:
        super().__init__(maps, signature)
        self.pictures, self.choice, self.white = pictures, choice, white
        self.steps = preprocess.bind(choice, signature, self.open(0)[0])
        self.keeps_shapes = isinstance(self.steps, preprocess.Recipe) and not self.steps.steps.crops
        self._require_only([PIXEL_MASK], "pictures")

    def __len__(self) -> int:
        return len(self.pictures)

    def sample(self, i: int) -> Sample:
        image, orientation = self.open(i)
        sample = Sample(self._completed(self.steps(image), {}))
        upright = (image.height, image.width)
        stored = upright[::-1] if orientation > 4 else upright
        for kind, rows in self.maps.items():
            entry = rows[i]
            values, is_upright = load_map(entry, kind, stored)
            if orientation != 1 and not is_upright and values.shape == stored:
                values = np.asarray(turn(Image.fromarray(values), orientation))
                if stored == upright or isinstance(entry, Boxes):
                    sample.remarks.add(f"The {kind} were turned with their pictures, which have an EXIF rotation")
            if values.shape != upright:
                name = entry if isinstance(entry, Path) else f"The array of {kind}"
                raise Error(
                    f"{name} has the size {' x '.join(map(str, values.shape[::-1]))}, but its picture "
                    f"{image.width} x {image.height}. Save {kind} at the size of their pictures."
                )
            sample.maps[kind] = self.steps.follow(values)
        return sample

    def picture(self, i: int) -> np.ndarray:
        if isinstance(self.steps, preprocess.Recipe):
            return self.steps.pixels(self.open(i)[0])
        return super().picture(i)

    def open(self, i: int) -> tuple[Image.Image, int]:
        entry = self.pictures[i]
        if isinstance(entry, Path):
            return open_picture(entry)
        pixels = np.asarray(entry)
        if pixels.dtype != np.uint8:
            if not 0 <= pixels.min() <= pixels.max() <= self.white:
                raise Error(f"Its values do not lie within 0 to {self.white}, as those of the other pictures do.")
            pixels = np.rint(pixels * (255 / self.white)).astype(np.uint8)
        return from_pixels(pixels, self.main), 1


def _stacked(each: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([own[name] for own in each]) for name in each[0]}
