"""Maps over their inputs. Each photograph is embedded once, and the browser lays tiny images over it."""

import base64
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from kq.plugin.result import Array
from kq.report.contents import FEW_MODELS, PICTURE_SIDE, Contents, Preview
from kq.report.page.colours import GREYS, MAGMA, TEAL, Ramp
from kq.report.rows import distinct, short_names, spaced

MOST_LAYERS, MOST_SAMPLES = 12, 48
MAP_SIDE, STRIP_UNITS = 64, 512
OPACITY = 0.65  # of a map over its photograph, as in page.css
SHADES = 16  # of the words
MARKUP = 110  # bytes around a tile or a word, at most
GLOW, WASH = MAGMA, TEAL  # over photographs, what is kept is bright


class Scale(NamedTuple):
    """From 0 at `faint` to 1 at `strong`, the value that is highlighted."""

    faint: float
    strong: float
    log: bool
    binary: bool

    @classmethod
    def of(cls, values: np.ndarray, declared: Array) -> "Scale":
        values = values[np.isfinite(values)]
        binary = bool(values.size and np.isin(values, (0, 1)).all())
        log = declared.log and not binary
        values = values[values > 0] if log else values
        low, high = 0.0, 1.0
        if values.size and not binary:
            low, high = np.percentile(values, (2, 98))  # a few extreme units would leave all the others one colour
            low, high = (low, high) if low < high else (values.min(), values.max())
        return cls(*((low, high) if declared.highlight == "high" else (high, low)), log, binary)

    def levels(self, values: np.ndarray) -> np.ndarray:
        if self.faint == self.strong:
            return np.where(np.isnan(values), np.nan, 0.5)
        with np.errstate(divide="ignore", invalid="ignore"):
            at, faint, strong = (np.log(x) if self.log else x for x in (values, self.faint, self.strong))
        return np.clip((at - faint) / (strong - faint), 0, 1)


class Word(NamedTuple):
    text: str
    shade: int
    foreground: bool


class Tile(NamedTuple):
    """One sample's map at one layer: an image or shaded words, or neither if the map is undefined."""

    layer: str
    label: str
    image: str = ""
    words: Sequence[Word] = ()


class Sample(NamedTuple):
    name: str
    preview: Preview
    tiles: dict[str, list[Tile]]  # by model
    mask_strip: str
    captions: dict[str, str]  # by model


class Gallery(NamedTuple):
    name: str
    declared: Array
    kind: str  # "images", "words", "sounds" or "strips"
    scale: Scale
    samples: list[Sample]
    remarks: list[str]

    @property
    def colours(self) -> list[str]:
        return shades(GLOW if self.kind in ("images", "sounds") else WASH)

    @property
    def glance(self) -> Sample:
        """The first sample, briefly: of more than two models, one row with the deepest layer of each."""
        first = self.samples[0]
        if len(first.tiles) <= 2:
            return first
        deepest = [tiles[-1] for tiles in first.tiles.values()]
        labels = [": ".join(filter(None, [model, first.captions.get(model)])) for model in first.tiles]
        row = [tile._replace(label=label) for label, tile in zip(labels, deepest, strict=True)]
        return first._replace(tiles={deepest[0].label: row})

    @property
    def has_masks(self) -> bool:
        masks = [sample.preview.mask for sample in self.samples]
        return any(mask is not None and mask.ndim == (2 if self.kind == "images" else 1) for mask in masks)


def map_names(report: Contents, metric: str) -> list[str]:
    return distinct(key[3] for key in report.map_keys() if key[1] == metric)


def gallery(report: Contents, metric: str, name: str, budget: int) -> Gallery:
    """The first samples' maps on one scale: as many as fit in `budget` bytes."""
    maps = {(key[0], key[2]): report.arrays[key] for key in report.map_keys() if (key[1], key[3]) == (metric, name)}
    shown, remarks = _selection(report, list(maps))
    maps = {(model, layer): maps[model, layer] for model, layers in shown.items() for layer in layers}
    previews = report.previews or [Preview(index) for index in range(len(report.ids))]
    previews = [p for p in previews if p.index < min(map(len, maps.values()))]
    previews = [p for p in previews if any(np.isfinite(x[p.index]).any() for x in maps.values())] or previews
    previews = previews[:MOST_SAMPLES]
    dimensions = max(array.ndim for array in maps.values()) - 1
    kind = "images" if dimensions > 1 else "words" if any(preview.words for preview in previews) else "strips"
    kind = "sounds" if kind == "strips" and any(preview.seconds for preview in previews) else kind
    if dimensions > 2:
        remarks.append("Each volume is averaged along its first axis.")
    if report.scale_of(metric, name) is not None:
        remarks.append("Values are shares of the inputs' own scale.")
    indices = [preview.index for preview in previews]
    picked = {(model, x): _flattened(report.comparable(model, metric, x, name)[indices]) for model, x in maps}
    declared = report.metrics[metric].arrays[name]
    scale = Scale.of(np.concatenate([array.ravel() for array in picked.values()]), declared)
    texts = {key[0]: x for key, x in report.arrays.items() if (key[1], key[3]) == (metric, declared.captions)}
    samples: list[Sample] = []
    for number, preview in enumerate(previews):
        tiles = {
            model: [
                _tile(layer, label, scale.levels(picked[model, layer][number]), preview, kind)
                for layer, label in layers.items()
            ]
            for model, layers in shown.items()
        }
        budget -= sum(len(tile.image) + MARKUP * (1 + len(tile.words) // 3) for row in tiles.values() for tile in row)
        if budget < 0 and samples:
            break
        mask = preview.mask if kind == "strips" and preview.mask is not None and preview.mask.ndim == 1 else None
        strip = "" if mask is None else _png(np.where(mask < 0, np.nan, mask), GREYS)
        captions = {model: str(x[preview.index]) for model, x in texts.items() if x.shape == (len(report.ids),)}
        samples.append(Sample(report.ids[preview.index], preview, tiles, strip, captions))
    if len(samples) < len(report.ids):
        remarks.append(f"These are {len(samples)} of the {len(report.ids):,} samples; arrays.npz has every map.")
    return Gallery(name, declared, kind, scale, samples, remarks)


def overlay(report: Contents, key: tuple[str, str, str, str], sample: int) -> np.ndarray:
    """A map as the page draws it, on the scale of the model's maps. Without a picture of the input it stands alone."""
    model, metric, _, name = key
    layers = [other[2] for other in report.arrays if other == (model, metric, other[2], name)]
    own = [_flattened(report.comparable(model, metric, x, name)[:MOST_SAMPLES]).ravel() for x in layers]
    scale = Scale.of(np.concatenate(own), report.metrics[metric].arrays[name])
    [levels] = scale.levels(_flattened(report.comparable(*key)[[sample]]))
    top = Image.fromarray((GLOW if levels.ndim > 1 else WASH)(np.atleast_2d(levels)))
    picture = next((x.picture for x in report.previews if x.index == sample and levels.ndim > 1), None)
    if picture is None:
        zoom = math.ceil(PICTURE_SIDE / max(top.size))
        under = Image.new("RGB", (top.width * zoom, max(top.height * zoom, 16)), "white")
    else:
        under = Image.fromarray(picture).convert("L").convert("RGB")
        top.putalpha(top.getchannel("A").point(lambda alpha: round(alpha * OPACITY)))
    top = top.resize(under.size, Image.Resampling.BOX)
    return np.array(Image.composite(top.convert("RGB"), under, top))


def shades(colours: Ramp = WASH) -> list[str]:
    return colours.names(np.linspace(0, 1, SHADES))


def photograph(picture: np.ndarray) -> str:
    """Small pictures would show JPEG's blocks."""
    return _encoded(Image.fromarray(picture), "png" if picture.size <= 3 * MAP_SIDE**2 else "jpeg")


def outline(mask: np.ndarray) -> str:
    """The foreground's edge as an SVG image, whose line keeps its width at any size."""
    inside = mask == 1
    strokes = []
    for move, cells in (("M{1} {0}h{2}", inside), ("M{0} {1}v{2}", inside.T)):
        turns = np.diff(np.pad(cells[1:] != cells[:-1], ((0, 0), (1, 1))).astype(int))
        for (line, start), (_, end) in zip(np.argwhere(turns > 0), np.argwhere(turns < 0), strict=True):
            strokes.append(move.format(line + 1, start, end - start))
    drawing = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {mask.shape[1]} {mask.shape[0]}" '
        f'preserveAspectRatio="none" fill="none" stroke-linecap="round"><defs><path id="edge" d="{"".join(strokes)}" '
        'vector-effect="non-scaling-stroke"/></defs><use href="#edge" stroke="#06323a" stroke-width="2.6" '
        'opacity=".55"/><use href="#edge" stroke="#8ffcee" stroke-width="1.1"/></svg>'
    )
    # A mask of speckles has an outline that is huge and hides the map.
    return data_uri(drawing.encode(), "svg+xml") if 0 < len(strokes) < 2000 else ""


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _flattened(maps: np.ndarray) -> np.ndarray:
    return maps.astype(float).mean(tuple(range(1, maps.ndim - 2)))


def _selection(report: Contents, keys: list[tuple[str, str]]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The models to show, each with its layers and their labels, and remarks on what that leaves out."""
    models = [model for model in report.models if any(model == key[0] for key in keys)]
    remarks, shown = [], {}
    if len(models) > FEW_MODELS:
        remarks.append(f"{FEW_MODELS} of the {len(models)} models are shown.")
    for model in spaced(models, FEW_MODELS):
        depth = {layer: number for number, layer in enumerate(report.models[model].layers)}
        layers = sorted((layer for owner, layer in keys if owner == model), key=lambda name: depth.get(name, math.inf))
        if len(layers) > MOST_LAYERS:
            remarks.append(f"{MOST_LAYERS} of the {len(layers)} layers are shown.")
        shown[model] = short_names(spaced(layers, MOST_LAYERS))
    return shown, distinct(remarks)


def _tile(layer: str, label: str, levels: np.ndarray, preview: Preview, kind: str) -> Tile:
    if np.isnan(levels).all():
        return Tile(layer, label)
    if kind == "sounds":
        return Tile(layer, label, image=_png(preview.heard(levels), GLOW))
    if kind != "words" or not preview.words or not preview.has_a_word_for_each(levels):
        return Tile(layer, label, image=_png(levels, GLOW if kind == "images" else WASH))
    # The words and the mask may each come with or without the padding, which may be on either side.
    real = ~np.isnan(levels)
    texts, mask = (
        np.asarray(part)[real] if len(part) == len(real) else part
        for part in (preview.words, [] if preview.mask is None else preview.mask)
    )
    words = [
        Word(str(text), round(level * (SHADES - 1)), at < len(mask) and mask[at] == 1)
        for at, (text, level) in enumerate(zip(texts, levels[real], strict=False))
    ]
    return Tile(layer, label, words=words)


def _png(levels: np.ndarray, colours: Ramp) -> str:
    """One pixel a unit, clear where the unit is undefined."""
    image = Image.fromarray(colours(np.atleast_2d(levels)))
    side = STRIP_UNITS if levels.ndim == 1 else MAP_SIDE
    return _encoded(image.resize((min(image.width, side), min(image.height, side)), Image.Resampling.BOX), "png")


def _encoded(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return data_uri(buffer.getvalue(), kind)
