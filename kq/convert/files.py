"""Write a model to disk, with no path of the user's in it, and never over a file that kq did not write."""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir

from kq.convert.transposes import TRANSPOSED_KEY
from kq.errors import Error
from kq.graph.weights import TRAINABLE_KEY
from kq.signature import CARD_KEY

INLINE_BYTES = 2_000_000_000  # a protobuf message ends at 2 GiB
SEAL_KEY = "kq.sha256"  # the file's last entry: hashes of all before it, and of the external data
NO_DATA = hashlib.sha256().hexdigest()
ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])/[^\s/]+/|\b[A-Za-z]:[\\/]")
NAMES_ONLY = {CARD_KEY, TRAINABLE_KEY, TRANSPOSED_KEY, "pkg.torch.onnx.name_scopes"}  # names may look like paths


def save(model: ir.Model, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write an ONNX file. Weights of more than 2 GB go beside it, in a file whose name has `.data` added.

    A file that kq wrote is replaced. Any other, or one that has been changed since, needs `overwrite`. An export
    of kq 0.2.0 is moved aside.
    """
    path, model = Path(path), model.clone()
    model.metadata_props.pop(SEAL_KEY, None)
    _forget_paths(model)
    weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    large = sum(tensor.nbytes for tensor in weights if tensor is not None) > INLINE_BYTES
    data = f"{path.name}.data" if large else None
    if not large:
        ir.external_data.load_to_model(model)  # or the file would point at data that lies elsewhere
    try:
        if not overwrite:
            refuse_foreign(path, data)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:  # a failed write leaves an older file whole
            ir.save(model, draft := Path(scratch, path.name), format="protobuf", external_data=data)
            seal = _seal(_hash(draft), _hash(Path(scratch, data)) if data else NO_DATA)
            with draft.open("ab") as file:
                file.write(seal)
            if not overwrite and _is_unsealed_export(path):
                _keep_aside(path)
            for written in sorted(Path(scratch).iterdir(), reverse=True):
                written.replace(path.with_name(written.name))
    except OSError as fault:
        raise Error(f"Cannot write {path}: {fault.strerror}. Choose another file name or folder.") from fault


def annotated_parts(model: ir.Model) -> Iterator[Any]:
    """All that has `metadata_props` and a `doc_string`."""
    yield model
    for graph in model.graphs():
        yield from (graph, *graph, *graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _forget_paths(model: ir.Model) -> None:
    """Other exporters leave stack traces and the places of checkpoints wherever there is room for notes."""
    for part in annotated_parts(model):
        for key, text in list(part.metadata_props.items()):
            if key not in NAMES_ONLY and ABSOLUTE_PATH.search(text):
                del part.metadata_props[key]
        if ABSOLUTE_PATH.search(part.doc_string or ""):
            part.doc_string = None
    for graph in model.graphs():
        if ABSOLUTE_PATH.search(graph.name or ""):
            graph.name = "graph"


def refuse_foreign(path: Path, data: str | None = None) -> None:
    """A card proves nothing, as a quantiser copies it into the file that it writes."""
    content = memoryview(path.read_bytes() if path.is_file() else b"")
    length = len(_seal(NO_DATA, NO_DATA))
    data_hash = bytes(content[-len(NO_DATA) :]).decode("latin-1")
    is_own = content[-length:] == _seal(hashlib.sha256(content[:-length]).hexdigest(), data_hash)
    foreign = [] if is_own or not os.path.lexists(path) or _is_unsealed_export(path) else [path]
    if data and (beside := path.with_name(data)).exists() and not (is_own and _hash(beside) == data_hash):
        foreign.append(beside)
    if foreign:
        raise Error(
            f"Cannot write {foreign[0]}: it exists, and is not as kq wrote it. Choose another name, or replace it "
            "with overwrite=True or --overwrite."
        )


def _is_unsealed_export(path: Path) -> bool:
    """Whether it has the card of kq 0.2.0, which wrote no seal, and nothing that another tool has added."""
    try:
        with path.open("rb") as file:
            file.seek(-len(_seal(NO_DATA, NO_DATA)), os.SEEK_END)
            if SEAL_KEY.encode() in file.read():
                return False
        entries = {x.key: x.value for x in onnx.ModelProto.FromString(path.read_bytes()).metadata_props}
        return entries.keys() <= {CARD_KEY, TRAINABLE_KEY} and "task" not in json.loads(entries[CARD_KEY])
    except Exception:  # it could be any file, or none
        return False


def _keep_aside(path: Path) -> None:
    """Without a seal, nothing shows that it is unchanged, so it is kept."""
    names = (path.with_name(f"{path.name}.earlier-{number}") for number in itertools.count(1))
    aside = path.rename(next(name for name in names if not os.path.lexists(name)))
    logging.getLogger("kq").warning(f"{path} held an export of an older kq, which is now {aside.name}.")


def _seal(own_hash: str, data_hash: str) -> bytes:
    """Protobuf reads two messages in a row as one, so this can be added to a finished file."""
    entry = onnx.StringStringEntryProto(key=SEAL_KEY, value=f"{own_hash} {data_hash}")
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
