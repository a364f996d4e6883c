"""What a model says about itself. `model.signature` is a `Signature`."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import numpy as np

from kq.errors import Error

Role = Literal["batch", "channel", "spatial", "token"]
Inputs = np.ndarray | dict[str, np.ndarray]

CARD_KEY = "kq"  # in the ONNX file's metadata_props
PADDING_MASK = "attention_mask"  # the usual name of an input whose zeros mark padding
ADDED_TO_PADDING = -(10**9)  # by a mask that is added to attention's scores
PIXEL_MASK = "pixel_mask"  # its zeros mark the padding of pictures: (batch, height, width)
DECODER_IDS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"  # the text that a model has written so far


def is_decoders(name: str) -> bool:
    return name in (DECODER_IDS, DECODER_MASK)


def as_array(value: Any, what: str) -> np.ndarray:
    """Any framework's array as numpy's. `what` names it in an error."""
    if hasattr(value, "detach"):  # a torch tensor may be on a GPU, need gradients, or have a type that numpy lacks
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        raise Error(f"The {what} have rows of different lengths. Give one regular array.") from None
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


@dataclass(frozen=True)
class Input:
    """One input of a model. The batch axis comes first, and a size that the model leaves free is None.

    The roles tell the kinds apart: a table is (batch, channel), token ids (batch, token), a time series or point
    cloud has one token axis beside its channels, an image has two spatial axes, and a clip or volume three.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]
    axes: tuple[Role, ...]
    doubt: str = ""  # where the model does not show the roles: the refusal for whatever rests on them

    @property
    def is_image(self) -> bool:
        return self.axes.count("spatial") == 2 and "token" not in self.axes

    @property
    def is_token_ids(self) -> bool:
        return self.dtype.kind in "iu" and self.axes == ("batch", "token")


@dataclass(frozen=True)
class Padding:
    """How a model is told which positions are padding: by a value in the main input, by a mask, or by lengths.

    The methods take one sample or a batch.
    """

    input: str
    value: float  # at the padding. If it is negative, as in a mask that is added to attention's scores, any negative is
    spare: tuple[int, ...] = ()  # the input's axes of size 1, counted from the end
    counts: tuple[str, int] | None = None  # if it holds lengths: of which input, and along which axis from the end
    channels: int | None = None  # if it is a series: the axis from the end that holds nothing but the value at padding

    def real(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        marks = np.squeeze(inputs[self.input], self.spare)
        if self.channels:
            return np.asarray((marks != self.value).any(axis=self.channels))
        if self.counts:
            return np.arange(np.shape(inputs[self.counts[0]])[self.counts[1]]) < marks[..., None]
        return marks >= 0 if self.value < 0 else marks != self.value

    def marks(self, real: np.ndarray) -> np.ndarray:
        """The mask or the length that says so."""
        marks = real.sum(axis=-1) if self.counts else np.where(real, int(self.value == 0), self.value)
        return np.expand_dims(marks, self.spare)


@dataclass(frozen=True)
class Preprocess:
    """How a picture becomes an input: resize, crop the centre to `size`, then (pixel / 255 - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, int] | None = None  # height and width, for a model that leaves them free
    resize: int | tuple[int, int] | None = None  # the short side, or height and width; None just covers `size`
    interpolation: str = "bilinear"  # the name of a Pillow filter
    crops: bool = True  # if not, `resize` is the short side, and the picture keeps its shape
    longest: int | None = None  # the most that the long side of an uncropped picture may be
    rounds: bool = False  # the crop's offset, as torchvision does, where others round it down

    def layout(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """For a picture of this size: the width and height to resize it to, and the box to keep, in Pillow's order."""
        short, long = sorted((height, width))
        rows, columns = self.size or (height, width)
        if isinstance(self.resize, tuple):
            tall, wide = self.resize
        elif self.crops:
            factor = max(rows / height, columns / width, (self.resize or 0) / short)
            tall, wide = int(height * factor + 1e-6), int(width * factor + 1e-6)
        else:
            side = min(self.resize or short, (self.longest or math.inf) * short / long)
            sides = (short, long) if round(side) == short else (round(side), int(side * long / short))
            rows, columns = tall, wide = sides if height < width else sides[::-1]
        top, left = (round(spare / 2) if self.rounds else spare // 2 for spare in (tall - rows, wide - columns))
        return (wide, tall), (left, top, left + columns, top + rows)


@dataclass(frozen=True)
class Tokenizer:
    """How a sentence becomes token ids."""

    definition: str = field(repr=False)  # the text of a tokenizer.json
    pad_id: int
    max_length: int
    pads: bool = True  # False where padding changes the model's answer, so that each sentence runs at its own length


@dataclass(frozen=True)
class Decoder:
    """How an encoder-decoder writes."""

    tokenizer: Tokenizer  # of its texts
    prompt: tuple[tuple[int, ...], ...]  # for each of the first positions, the tokens that it may choose among
    given: int  # so many of those positions come before a text, and are not scored
    end: int
    never: tuple[int, ...] = ()  # tokens that it does not choose
    never_first: tuple[int, ...] = ()  # the same, just after the prompt


@dataclass(frozen=True)
class Card:
    """What ONNX itself has no place for. A bare file has an empty card."""

    name: str = ""
    framework: str = ""
    layers: dict[str, str] = field(default_factory=dict)  # the user's name for a layer -> its ONNX tensor
    classes: tuple[str, ...] = ()
    preprocess: Preprocess | None = None
    tokenizer: Tokenizer | None = None
    task: str = ""
    output: str = ""  # the one that answers
    axes: tuple[Role, ...] = ()  # of the main input
    columns: tuple[str, ...] = ()  # a table's, in the model's order
    decoder: Decoder | None = None
    sample_rate: int = 0  # of a model that takes a waveform
    most_samples: int = 0  # of that waveform, where the model itself fills it up with silence to this length

    @property
    def writes(self) -> bool:
        """Whether the model's labels are texts."""
        return self.decoder is not None or self.task == "transcription"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        def frozen(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in pairs}

        fields = json.loads(text, object_pairs_hook=frozen)
        parts = {"preprocess": Preprocess, "tokenizer": Tokenizer}
        if own := fields.get("decoder"):
            own |= {"tokenizer": Tokenizer(**own["tokenizer"]), "prompt": tuple(map(tuple, own["prompt"]))}
            fields["decoder"] = Decoder(**own)
        return cls(**fields | {key: part(**fields[key]) for key, part in parts.items() if fields.get(key)})


@dataclass(frozen=True)
class Signature:
    """What a model takes and gives.

    Each of its `inputs` has a `name`, `dtype`, `shape` and `axes`, and the first is the main one. `card` holds what was
    declared, such as `classes`, `preprocess` and `tokenizer`. `n_classes` is the width of a classifier's output.
    """

    inputs: tuple[Input, ...]  # the first is the main one, where noise enters and gradients end
    card: Card = field(default_factory=Card)
    n_classes: int | None = None  # the width of an output of shape (batch, n); a single logit counts as 2
    padding: Padding | None = None
    takes_nan: bool = False  # for a missing value in the main input
