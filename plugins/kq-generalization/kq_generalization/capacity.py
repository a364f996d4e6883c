"""How many labels a network can memorise (Bartlett et al., 2019), and a linear head on a layer (Cover, 1965)."""

import functools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import scipy

import kq
from kq import fitting

PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Mul", "Div", "PRelu", "BatchNormalization"}
SUMS = {"Add", "Sub", "Neg", "Sum", "Mean", "ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool"}
MOVES = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather", "Pad", "Cast"}
MOVES |= {"Expand", "Tile", "Identity", "Resize", "DepthToSpace", "SpaceToDepth"}
KINKS = {"Relu": 1, "LeakyRelu": 1, "PRelu": 1, "Abs": 1, "Clip": 2, "HardSigmoid": 2}
CHOICES = {"Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"}
FIXED = {"Input", "Equal", "Greater", "Less", "Not"}  # they do no harm where no weight comes before them
ROUNDING = 1e-6  # of the widest direction. A narrower one is float32's rounding, and no feature
APART = 1e-8  # two classes whose hulls are closer than this touch


@kq.metric(
    quantities={
        "vc_bound": kq.Quantity("no more samples than this can be given every labelling", "samples"),
        "samples": kq.Quantity("how many random labels a linear head fits", "samples", None, (0, math.inf)),
        "fitted": kq.Quantity("share of the random labellings of all the samples that it fits", bounds=(0, 1)),
    },
    arrays={"rank": "how many independent features the layer has on these samples"},
    citation="Bartlett, Harvey, Liaw and Mehrabian (2019), Nearly-tight VC-dimension and pseudodimension bounds; "
    "Cover (1965), Geometrical and statistical properties of systems of linear inequalities",
)
def capacity(
    model: kq.Model, data: kq.Samples, features: kq.Features, layers: list[str], seed: int, *, trials: kq.Count = 16
) -> dict[str, dict[str, Any]]:
    """How many random labels the network could fit, and how many a linear head on each layer does."""
    features.require_finite(*layers)
    longest = data.longest()
    results: dict[str, dict[str, Any]] = {"": {"vc_bound": vc_bound(model.operators(longest.inputs), len(data))}}
    pooled = [features.pooled(layer)[np.argsort(data.ids)] for layer in layers]
    for layer, x in zip(layers, fitting.side_by_side(whitened, pooled, model.device.threads), strict=True):
        rngs = np.random.default_rng(abs(seed)).spawn(trials)
        counts = np.array(fitting.side_by_side(functools.partial(most_fitted, x), rngs, model.device.threads))
        whole = counts == len(x)
        each = kq.PerSample(counts, converged=~whole, reason="the head fits all the samples, so give more")
        results[layer] = {
            "samples": each.mean(),
            "fitted": kq.Estimate.of_share(whole.sum(), trials),
            "rank": x.shape[1] - 1,
        }
    return results


def whitened(x: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the features and a constant. A head fits just the same labels on them."""
    x = x / np.maximum(np.abs(x).max(axis=0), 1e-30).astype(float)
    u, sizes, _ = np.linalg.svd(np.c_[x, np.ones(len(x))], full_matrices=False)
    return u[:, sizes > ROUNDING * sizes[0]]


def most_fitted(x: np.ndarray, rng: np.random.Generator) -> int:
    """How many samples come, in a random order and with random labels, before the first that no head can also fit."""
    count, width = x.shape
    if width == count:
        return count
    most = min(count, 3 * width + 40)  # Cover's count leaves more a chance below 1e-9
    signed = x[rng.permutation(count)[:most]] * rng.choice([-1, 1], (most, 1))
    # No head fits where some mean of the signed samples is 0.
    columns, zero = np.c_[signed * math.sqrt(count / width), np.ones(most)].T, np.eye(1, width + 1, width)[0]
    fits, fails, n = 0, most + 1, min(2 * width, most)  # Cover's median comes first
    while fails - fits > 1:
        weights, distance = scipy.optimize.nnls(columns[:, :n], zero)
        if distance < APART:  # the samples after the last in that mean play no part
            fails = int(np.flatnonzero(weights)[-1]) + 1
        else:  # and neither do those that would bring no mean closer
            fits = n + int(np.argmax([*((zero - columns[:, :n] @ weights) @ columns[:, n:] > 0), True]))
        # The answer is seldom further from the median than a few times the root of the width.
        n = int(np.clip((fits + fails) // 2, n - (leap := math.ceil(2 * math.sqrt(width))), max(n + leap, fits + 1)))
        n = min(n, fails - 1)
    return fits


def vc_bound(operators: list[kq.Operator], n: int) -> kq.Estimate:
    """Between its kinks, each value is a polynomial of the weights, and polynomials allow only so many signs.

    With W_i weights before the i-th stage of kinks, w = sum W_i, and R the kinks' summed degrees, m samples get at most
    2^stages (2 e m R / w)^w labellings. The bound is the m at which that falls below 2^m.
    """
    degrees: list[int] = []
    stages: list[int] = []
    weights, tests = defaultdict[int, dict[str, int]](dict), 0
    for operator in operators:
        kind, read = operator.kind, [degrees[source] for source in operator.sources]
        own = dict(list(operator.weights.items())[: 2 if kind == "BatchNormalization" else None])
        own = own if kind in PRODUCTS | SUMS | {"Gather", "Concat"} else {}
        is_known = kind in PRODUCTS | SUMS | MOVES | CHOICES or kind in KINKS or (kind in FIXED and not any(read))
        if not is_known or (kind == "Div" and read[-1] and len(read) > 1):
            return kq.Estimate.undefined(f"the bound is for piecewise linear networks, and this one has {kind}", n)
        degree = sum(read) + bool(own) if kind in PRODUCTS else max([*read, bool(own)])
        stage, kinks = max((stages[source] for source in operator.sources), default=0), _kinks(operator, operators)
        weights[stage] |= own
        tests += kinks * operator.size * degree
        degrees.append(degree)
        stages.append(stage + bool(kinks and degree))
    before: dict[str, int] = {}
    total = sum(sum((before := before | weights[stage]).values()) for stage in range(stages[-1] + 1))
    bound, tests = float(total), tests + degrees[-1]
    for _ in range(50 if total else 0):
        bound = stages[-1] + 1 + total * math.log2(2 * math.e * bound * tests / total)
    return kq.Estimate.with_error(math.floor(bound), 0, n)


def _kinks(operator: kq.Operator, operators: list[kq.Operator]) -> int:
    """The comparisons that settle one output value."""
    if operator.kind not in CHOICES:
        return KINKS.get(operator.kind, 0)
    pooled = math.prod(operator.attributes.get("kernel_shape", [operators[operator.sources[0]].size // operator.size]))
    return math.comb(max(pooled, len(operator.sources) + len(operator.weights)), 2)
