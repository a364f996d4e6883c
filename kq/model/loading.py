"""From any source to a `kq.Model`, or to an ONNX file."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from kq import convert
from kq.convert import transposes
from kq.convert.cards import card_of
from kq.convert.decoders import declared_by
from kq.convert.reuse import Export
from kq.convert.tokenizer import padding_tried
from kq.data import preprocess as preprocessing
from kq.errors import Error, unknown
from kq.graph import load as graphs
from kq.graph.network import Network
from kq.graph.towers import Towers, tower
from kq.model.adapter import Model, rebuilt
from kq.model.tasks import Task
from kq.plugin import hooks
from kq.runtime import Device
from kq.signature import CARD_KEY, Card, Preprocess

Names = str | Iterable[str]  # as one text, they have commas between

HIGHEST_RATE = 10**6
CHECKPOINTS = {".pt", ".pth", ".ckpt", ".pkl", ".safetensors", ".h5"}


def load(
    source: Any,
    example: Any = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    task: str | None = None,
    output: str | None = None,
    axes: Names | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    sample_rate: int | None = None,
) -> Model:
    """Any model as a `kq.Model`.

    `source` is an .onnx file, an `onnx.ModelProto`, "hf:NAME", a .keras file, a SavedModel folder, or a live PyTorch,
    Keras, JAX or Flax model. `example` is a batch that it accepts. `device` is "auto", "cpu", "cuda" or "cuda:INDEX".

    The rest overrule what the model declares: what it is for, which output or layer answers, the roles of its main
    input's axes, its tokenizer, as a hub name, a folder or a tokenizer.json, and the rate of the waveform it takes.
    """
    stays = isinstance(source, Model) and (device, threads) == ("auto", None)
    place = source.device if stays else Device.choose(device, threads)
    facts = _facts(task=task, output=output, axes=axes, tokenizer=tokenizer, sample_rate=sample_rate)
    if isinstance(source, Model) and not facts:
        return source if stays else rebuilt(source, device=place)
    return _declared(source, example, place, facts)


def export(
    source: Any,
    path: str | os.PathLike[str],
    example: Any = None,
    *,
    preprocess: Any = None,
    classes: Iterable[str] | None = None,
    task: str | None = None,
    output: str | None = None,
    axes: Names | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    sample_rate: int | None = None,
    columns: Names | None = None,
    overwrite: bool = False,
) -> None:
    """Write any model that `load` takes as an ONNX file that carries its layer names and all that is declared here.

    `columns` names the inputs of a model of tables, in its order. A file that kq did not write needs `overwrite`.
    """
    if isinstance(source, str | os.PathLike) and Path(source).resolve() == Path(path).resolve():
        raise Error(f"{path} is the model itself. Export to another file.")
    facts = _facts(task=task, output=output, axes=axes, tokenizer=tokenizer, sample_rate=sample_rate, columns=columns)
    model = _declared(source, example, Device(), facts)
    signature, card = model.signature, model.signature.card
    if preprocess is not None:
        steps = preprocessing.parse(preprocess)
        if not isinstance(steps, Preprocess) or not signature.inputs[0].is_image:
            raise Error(
                "A file can carry only a named preprocessing, or a mean and std, and only for a model of images."
            )
        card = replace(card, preprocess=preprocessing.sized(steps, signature))
    if classes is not None:
        card = replace(card, classes=tuple(map(str, classes)))
        count = model.task.named(card.classes).width if "score" in model.task.offers else signature.n_classes
        if len(card.classes) != count:
            raise Error(f"The model has {count or 'no'} classes, but {len(card.classes)} names were given.")
    shape = model.compiler.network.probe[0]
    if columns is not None and not len(set(card.columns)) == len(card.columns) == math.prod(shape):
        raise Error(f"A sample holds {math.prod(shape)} values, and columns= needs a different name for each.")
    transposes.fold(graph := _with_card(_whole(model), card))
    convert.save(graph, path, overwrite=overwrite)


class Loader:
    """Loads one model after another. A live model that comes again keeps its export, and gets its current weights."""

    def __init__(self) -> None:
        self._export: Export | None = None
        self._subject = self._example = None

    def load(self, source: Any, example: Any = None) -> Model:
        subject = source[0] if isinstance(source, tuple) and source else source
        if not callable(subject):
            return load(source, example)
        if example is None and subject == self._subject:
            example = self._example
        graph = _as_onnx(source, example, self._exported)
        self._subject, self._example = subject, example
        return _as_model(graph, _shapes(graph, example), "", Device.choose("auto"))

    def _exported(self, source: Any, example: Any) -> ir.Model:
        if isinstance(source, str | os.PathLike):  # a plugin's replacement
            return convert.export(source, example)
        with convert.silence():
            self._export = Export.of(convert.live_source(source, example), self._export)
        return self._export.model


def _as_onnx(source: Any, example: Any, exporter: Callable[[Any, Any], ir.Model] = convert.export) -> ir.Model:
    if (replacement := hooks.manager().hook.kq_load_model(source=source, example=example)) is not None:
        source = replacement
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        is_onnx = not (str(source).startswith("hf:") or path.is_dir() or path.suffix == ".keras")
        if is_onnx and path.suffix.lower() in CHECKPOINTS:
            raise Error(
                f"{path.name} is a framework's checkpoint, and kq never opens a pickle or bare weights. Build the "
                "model and call kq.load(net, example=x), or run: kq export FILE.py:NAME --example x.npy -o model.onnx"
            )
    else:
        is_onnx = isinstance(source, onnx.ModelProto)
    transposes.unfold(graph := graphs.read(source) if is_onnx else exporter(source, example))
    return graph


def _facts(**given: Any) -> dict[str, Any]:
    """What the user declares, in the form that a card holds."""
    facts = {key: value for key, value in given.items() if value is not None}
    for key in facts.keys() & {"axes", "columns"}:
        names = facts[key]
        facts[key] = tuple(map(str.strip, names.split(","))) if isinstance(names, str) else tuple(map(str, names))
    if "task" in facts and facts["task"] not in (known := Task.installed()):
        raise unknown("task", str(facts["task"]), known)
    if "sample_rate" in facts:
        if not isinstance(rate := facts["sample_rate"], int | np.integer) or not 1 < rate <= HIGHEST_RATE:
            raise Error(f"sample_rate is a whole number of steps a second, such as 16000, and not {rate!r}.")
        facts["sample_rate"] = int(rate)
    return facts


def _declared(source: Any, example: Any, device: Device, facts: dict[str, Any]) -> Model:
    """The model, with these facts in place of those on its card."""
    if isinstance(source, Model):
        network, name = source.compiler.network, source.name
        graph, shapes = _whole(source), {x.name: shape for x, shape in zip(network.inputs, network.probe, strict=True)}
    else:
        graph = _as_onnx(source, example)
        name, shapes = _name(source, card_of(graph)), _shapes(graph, example)
    card = card_of(graph)
    if "tokenizer" in facts:
        facts = {key: x for key, x in facts.items() if key != "tokenizer"} | declared_by(facts["tokenizer"], graph)
    if card.output and len({card.layers.get(x, x) for x in (card.output, facts.get("output", card.output))}) > 1:
        card = replace(card, task="", classes=())  # they were said of the other output
    card = replace(card, **facts)
    model = _as_model(_with_card(graph, card) if facts else graph, shapes, name, device)
    if "tokenizer" not in facts or model.towers:
        return model
    if not (main := model.signature.inputs[0]).is_token_ids:
        raise Error(f"A tokenizer needs a model of token ids, and the input {main.name!r} takes none. Leave it out.")
    padding = model.signature.padding
    if padding and not (tried := padding_tried(facts["tokenizer"], graph, padding)).pads:
        return _as_model(_with_card(graph, replace(card, tokenizer=tried)), shapes, name, device)
    return model


def _name(source: Any, card: Card) -> str:
    """A file's own name comes before its card's, which twins share, unless it says nothing."""
    if not isinstance(source, str | os.PathLike):
        return card.name
    path = Path(source)
    return path.stem if (path.is_file() and path.stem != "model") or not card.name else card.name


def _whole(model: Model) -> ir.Model:
    graph = model.compiler.network.model
    return model.towers.whole(graph) if model.towers else graph


def _with_card(graph: ir.Model, card: Card) -> ir.Model:
    copy = graph.clone()
    copy.metadata_props[CARD_KEY] = card.to_json()
    return copy


def _shapes(graph: ir.Model, example: Any) -> dict[str, tuple[int, ...]]:
    """One sample's shape for each input that the example has."""
    if not isinstance(example, Mapping):
        arrays = [] if example is None else example if isinstance(example, tuple | list) else [example]
        example = dict(zip((value.name for value in graph.graph.inputs), arrays, strict=False))
    return {key: tuple(np.shape(value))[1:] for key, value in example.items()}


def _as_model(graph: ir.Model, shapes: Mapping[str, tuple[int, ...]], name: str, device: Device) -> Model:
    if towers := Towers.of(graph, card_of(graph)):
        graph = tower(graph, towers.measured)
    loaded = Model.of(Network(graph, shapes), name, device, hooks.gradient_rules())
    loaded.towers = towers
    for note in loaded.compiler.notes:
        logging.getLogger("kq").warning(note)
    return loaded
