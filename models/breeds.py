"""Build ResNet-18 with a linear head for the breeds in a folder of pets. Needs the `hub` extra.

python models/breeds.py PETS breeds.onnx

PETS holds images/ and labels.csv, with the columns id and breed. The head is fitted to half of the pictures.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax

import kq
from kq import fitting
from kq.convert import export, save
from kq.signature import CARD_KEY, Card

BASE, FEATURES = "hf:microsoft/resnet-18", "classifier.0"
PENALTY = 0.01


def breeds(pets: Path) -> kq.Dataset:
    """All the pictures, labelled by breed."""
    sheet = pd.read_csv(pets / "labels.csv", dtype=str).set_index("id")
    ids = sorted(file.stem for file in (pets / "images").glob("*.jpg"))
    return kq.Dataset.read(pets / "images", labels=sheet.breed[ids].to_numpy(str))


def is_training(ids: list[str]) -> np.ndarray:
    return fitting.folds(ids, 2, seed=1) == 0


def logistic_regression(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights (classes, features) and the biases."""
    mean, targets = x.mean(axis=0), np.eye(labels.max() + 1)[labels]
    rows = np.column_stack([x - mean, np.ones(len(x))])

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        guesses = log_softmax(rows @ flat.reshape(rows.shape[1], -1), axis=1)
        slope = rows.T @ (np.exp(guesses) - targets) / len(x)
        return PENALTY * flat @ flat / 2 - np.vdot(targets, guesses) / len(x), PENALTY * flat + slope.ravel()

    best = minimize(loss, np.zeros(rows.shape[1] * targets.shape[1]), jac=True, method="L-BFGS-B").x
    weights, bias = np.split(best.reshape(rows.shape[1], -1), [-1])
    return weights.T, bias[0] - mean @ weights


def build(pets: Path) -> ir.Model:
    network = export(BASE)
    model = kq.load(ir.to_proto(network))
    data = breeds(pets).prepare(model.signature)
    assert data.labels is not None
    features, training = kq.Features(model, data, [FEATURES], keep=False).pooled(FEATURES), is_training(data.ids)
    weights, bias = logistic_regression(features[training], data.labels[training])
    right = (features @ weights.T + bias).argmax(axis=1) == data.labels
    print(f"Accuracy on the {(~training).sum()} other pictures: {right[~training].mean():.2f}", file=sys.stderr)

    head = [node for node in network.graph if node.op_type == "Gemm"][-1]
    for value, array in zip(head.inputs[1:], (weights, bias), strict=True):
        value.const_value, value.shape = ir.tensor(array.astype(np.float32), name=value.name), ir.Shape(array.shape)
    for value in {*head.outputs, *network.graph.outputs}:
        value.shape = ir.Shape([value.shape[0], len(bias)])
    card = Card.from_json(network.metadata_props[CARD_KEY])
    network.metadata_props[CARD_KEY] = replace(card, name="resnet-18-breeds", classes=data.class_names).to_json()
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pets", type=Path, help="the folder with images/ and labels.csv")
    parser.add_argument("file", type=Path, help="the ONNX file to write")
    options = parser.parse_args()
    save(build(options.pets), options.file)
