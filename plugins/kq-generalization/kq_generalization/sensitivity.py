"""The norm of the Jacobian of the class probabilities, or of any other answer (Novak et al., 2018)."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

import kq

HELD_VALUES = 2**21  # of the cotangents and gradients that share a forward pass
ROUNDING = 1e-6  # of the largest cotangent. The square of a smaller one is lost in float32


@kq.metric(
    quantities={
        "jacobian": kq.Quantity("Frobenius norm of the answer's Jacobian", "per input unit", None, (0, np.inf))
    },
    needs=["loss", "gradients"],
    citation="Novak, Bahri, Abolafia, Pennington and Sohl-Dickstein (2018), Sensitivity and generalization in neural "
    "networks: an empirical study",
)
def sensitivity(
    model: kq.Model, batch: kq.Batch, *, passes: Annotated[int, kq.Range(at_least=4)] = 16
) -> dict[str, Any]:
    """How fast the answer, such as the class probabilities, changes with the input."""
    task, answer = model.task, model.answer(batch.inputs)
    is_exact = answer[0].size <= passes
    probes = _probes(answer.reshape(len(batch), -1), batch, passes)
    cotangents: Iterator[np.ndarray] = (task.response_gradient(answer, x.reshape(answer.shape), batch) for x in probes)
    cotangents = iter(_independent(np.array(list(cotangents), float))) if is_exact else cotangents
    at_once, parts = max(1, HELD_VALUES // (answer.size + batch.main.size)), []
    while group := list(itertools.islice(cotangents, at_once)):
        parts.append(_squares(model, batch, np.array(group, float)))
    squares = np.concatenate(parts)
    if is_exact:
        return {"jacobian": kq.PerSample(np.sqrt(squares.sum(axis=0)), error=0)}
    largest, others = np.split(squares, [passes // 2])
    norm = np.sqrt(largest.sum(axis=0) + others.mean(axis=0))
    error = others.std(axis=0, ddof=1) / np.sqrt(len(others)) / np.maximum(2 * norm, 1e-300)
    return {"jacobian": kq.PerSample(norm, error)}


def _squares(model: kq.Model, batch: kq.Batch, cotangents: np.ndarray) -> np.ndarray:
    """The squared length of each pass's gradient: (passes, samples)."""
    # A confident answer's cotangents are so small that float32 would lose them, or work on them slowly.
    sizes = np.abs(cotangents).max(axis=tuple(range(2, cotangents.ndim)), keepdims=True)
    gradients = model.backward_each(batch.inputs, cotangents / np.where(sizes > 0, sizes, 1), task=model.task)
    flat = gradients.reshape(len(gradients), len(batch), -1)
    return np.einsum("psv,psv->ps", flat, flat, dtype=float) * sizes.reshape(flat.shape[:2]) ** 2


def _probes(answer: np.ndarray, batch: kq.Batch, passes: int) -> Iterator[np.ndarray]:
    """The largest entries get a pass each. Random sums of all the others estimate what is left."""
    size = answer.shape[1]
    alone = size if size <= passes else passes // 2
    largest = np.argpartition(-answer, alone - 1, axis=1)[:, :alone]
    yield from ((np.arange(size) == entries[:, None]).astype(float) for entries in largest.T)
    if alone < size:
        rngs = list(map(batch.rng, range(len(batch))))
        for _ in range(passes - alone):
            signs = np.array([rng.choice([-1.0, 1.0], size) for rng in rngs])
            np.put_along_axis(signs, largest, 0, axis=1)
            yield signs


def _independent(cotangents: np.ndarray) -> np.ndarray:
    """As few as give the same sum of squared gradients. Probabilities add up to 1, so one of theirs is spare."""
    flat = cotangents.reshape(*cotangents.shape[:2], -1).swapaxes(0, 1)
    turns, sizes, _ = np.linalg.svd(np.nan_to_num(flat))
    needed = (sizes > ROUNDING * sizes[:, :1]).sum(axis=1).max(initial=1)
    return (turns.mT[:, :needed] @ flat).swapaxes(0, 1).reshape(needed, *cotangents.shape[1:])
