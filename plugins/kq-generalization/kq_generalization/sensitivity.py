"""The norm of the Jacobian of the class probabilities (Novak et al., 2018)."""

from typing import Annotated, Any

import numpy as np
import scipy

import kq


@kq.metric(
    quantities={
        "jacobian": kq.Quantity("Frobenius norm of the probabilities' Jacobian", "per input unit", "lower", (0, np.inf))
    },
    needs=["classifier", "gradients"],
    citation="Novak, Bahri, Abolafia, Pennington and Sohl-Dickstein (2018), Sensitivity and generalization in neural "
    "networks: an empirical study",
)
def sensitivity(
    model: kq.Model, batch: kq.Batch, *, passes: Annotated[int, kq.Range(at_least=4)] = 16
) -> dict[str, Any]:
    """How fast the class probabilities change with the input."""
    p = scipy.special.softmax(model.scores(batch.inputs).astype(float), axis=1)
    classes = p.shape[1]
    exact = classes if classes <= passes else passes // 2
    # The likeliest classes get a pass each. Random sums of all the others estimate what little is left.
    probes = np.zeros((min(classes, passes), *p.shape))
    for i, ranked in enumerate(np.argsort(-p, axis=1)):
        probes[np.arange(exact), i, ranked[:exact]] = 1
        probes[exact:, i, ranked[exact:]] = batch.rng(i).choice([-1, 1], (len(probes) - exact, classes - exact))
    squares = np.empty(probes.shape[:2])
    for square, probe in zip(squares, probes, strict=True):
        through_softmax = p * (probe - (probe * p).sum(axis=1, keepdims=True))
        gradient = model.backward(batch.inputs, through_softmax).gradients[model.entry]
        square[:] = np.square(gradient, dtype=float).reshape(len(batch), -1).sum(axis=1)
    if exact == classes:
        return {"jacobian": kq.PerSample(np.sqrt(squares.sum(axis=0)), error=0)}
    norm = np.sqrt(squares[:exact].sum(axis=0) + squares[exact:].mean(axis=0))
    error = squares[exact:].std(axis=0, ddof=1) / np.sqrt(passes - exact) / np.maximum(2 * norm, 1e-300)
    return {"jacobian": kq.PerSample(norm, error)}
