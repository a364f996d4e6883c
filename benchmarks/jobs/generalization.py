"""The baselines of kq-generalization."""

import bisect
import functools
import math

import numpy as np
import onnx
import scipy
import torch
from kq_generalization.clever import weibull_end
from torch.nn import functional

import kq
from benchmarks.harness import LAST_STAGE
from benchmarks.jobs.subjects import BLOCK, SCRATCH, Job, Subject, pets, scenes, unfolded_scenes

INITIAL = SCRATCH / "initial.onnx"


@Job(scenes, (100, 1000), [], "jacobian", 1e-3)
def sensitivity(s: Subject) -> float:
    """One forward pass serves the backward passes of all the classes."""
    norms = []
    for part in s.x.split(s.twin.batch):
        totals = s.twin.net(part.requires_grad_()).softmax(1).sum(0)
        squares = sum(torch.autograd.grad(total, part, retain_graph=True)[0].square() for total in totals)
        norms.append(squares.sum((1, 2, 3)).sqrt())
    return float(torch.cat(norms).mean())


@Job(scenes, (2, 20), [], "distance", 0.25)
def clever(s: Subject, radius: float = 5, maxima: int = 16, draws: int = 8) -> float:
    """One forward pass serves both rivals. The fit of the maxima is kq's, as scipy's takes longer than the passes."""
    distances = []
    for x, (scores, classes) in zip(s.x, zip(*s.twin.logits(s.x).topk(3), strict=True), strict=True):
        lengths = radius * torch.rand(maxima * draws, 1) ** (1 / x.numel())
        points, slopes = (
            x + (functional.normalize(torch.randn(len(lengths), x.numel())) * lengths).view(-1, *x.shape),
            [],
        )
        for part in points.split(s.twin.batch):
            top, *rivals = s.twin.net(part.requires_grad_()).sum(0)[classes]
            slopes.append(
                [torch.autograd.grad(top - own, part, retain_graph=True)[0].flatten(1).norm(dim=1) for own in rivals]
            )
        ends = [weibull_end(own.reshape(maxima, draws).max(axis=1))[0] for own in np.hstack(slopes, dtype=float)]
        distances.append(min(radius, *(scores[0] - scores[1:]).numpy() / ends))
    return np.mean(distances)


@Job(unfolded_scenes, (50, 500), [], "cosine", 1e-3, "torch.func")
def stiffness(s: Subject) -> float:
    """From whole gradients, all held in memory."""

    def loss(weights: dict[str, torch.Tensor], one: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(torch.func.functional_call(s.twin.whole, weights, one[None])[0].double(), label)

    each, n = torch.vmap(torch.func.grad(loss), (None, 0, 0), chunk_size=s.twin.batch), len(s.x)
    gradients = each(dict(s.twin.whole.named_parameters()), s.x, s.labels).values()
    directions = functional.normalize(torch.cat([own.flatten(1) for own in gradients], 1), eps=1e-30)
    return float((directions @ directions.T).fill_diagonal_(0).sum() / (n * (n - 1)))


@functools.cache
def _first_weights() -> dict[str, torch.Tensor]:
    """Those of `BLOCK` in `INITIAL`, which is the demo's network with random filters."""
    model, rng = onnx.load(kq.demo.MODEL), np.random.default_rng(0)
    for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4):
        drawn = rng.normal(0, onnx.numpy_helper.to_array(tensor).std(), tensor.dims)
        tensor.CopyFrom(onnx.numpy_helper.from_array(drawn.astype(np.float32), tensor.name))
    onnx.save(model, INITIAL)
    initial = kq.load(INITIAL)
    return {name: torch.tensor(initial.weights[name]) for name in initial.learned(BLOCK)}


def _rewindable() -> Subject:
    _first_weights()
    return unfolded_scenes()


@Job(_rewindable, (100, 1000), [BLOCK], "error", 0.01, options={"initial": str(INITIAL)})
def criticality(s: Subject) -> np.ndarray:
    """The errors of kq's search, on its noise. Each pass starts from the features before the block."""
    twin, first, weights = s.twin, _first_weights(), s.twin.whole.state_dict()
    depth = twin.layers.index(BLOCK)
    parts = twin.activations(s.x, [twin.layers[depth - 1]])[0].split(twin.batch)
    start, end = (torch.cat([own[name].flatten() for name in first]) for own in (first, weights))
    noise = torch.tensor(np.array([np.random.default_rng([0, n]).standard_normal(len(end), "f4") for n in range(3)]))

    def wrong(flat: torch.Tensor) -> torch.Tensor:
        for name, values in zip(first, flat.split([own.numel() for own in first.values()]), strict=True):
            weights[name].copy_(values.view(weights[name].shape))
        return (torch.cat([twin.net[depth:](part) for part in parts]).argmax(1) != s.labels).float()

    trained, errors = wrong(end), np.full((5, 10), np.nan)
    for row, alpha in zip(errors, np.linspace(0, 1, 5), strict=True):
        centre = start.lerp(end, alpha)
        found = trained if alpha == 1 else wrong(centre)
        row[0] = found.mean()
        for level in range(9 if alpha else 0):
            if (found - trained).mean() > 0.05 + 2 * (found - trained).std(correction=0) / len(s.x) ** 0.5:
                break
            sigma = 2.0 ** (level - 5) * end.square().mean().sqrt()
            found = torch.stack([wrong(centre + sigma * draw) for draw in noise]).mean(0)
            row[level + 1] = found.mean()
    wrong(end)
    return errors


@functools.cache
def _kqs_noise(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape))


@Job(pets, (20, 200), [LAST_STAGE], "input_information", 1e-3)
def information_plane(s: Subject, noise: float = 0.5, draws: int = 4) -> float:
    """On kq's own noise. On 20 samples, other draws would move the answer by a tenth."""
    features = s.twin.pooled(s.x, [LAST_STAGE])[0][np.argsort(s.ids)]
    x = features / (noise * features.var(0, correction=0).sum().sqrt())
    density = -torch.cdist(x + _kqs_noise(draws, *x.shape), x[None]).square() / 2
    return float(density.log_softmax(2).diagonal(0, 1, 2).mean()) + math.log(len(x))


@Job(scenes, (100, 1000), [], "high_error", 1e-3, options={"delta": 20})
def frequency(s: Subject, delta: float = 20) -> float:
    outputs, flat = s.twin.logits(s.x).softmax(1).numpy(), s.x.flatten(1).numpy()
    targets, products = np.eye(outputs.shape[1], dtype=np.float32)[s.labels], flat @ flat.T
    weights = np.exp((2 * products - products.diagonal() - products.diagonal()[:, None]) / np.float32(2 * delta))
    weights /= weights.sum(axis=1, keepdims=True)
    misses, wanted = (np.linalg.norm(own - weights @ own) for own in (outputs - targets, targets))
    return misses / wanted


@Job(scenes, (300, 1000), [BLOCK], "samples", 0.15, "scipy", {"trials": 8})
def capacity(s: Subject, trials: int = 8) -> float:
    """Bisects each trial's samples. No head fits those that have 0 in their hull, which `nnls` finds the quickest."""
    x, rng = functional.pad(s.twin.pooled(s.x, [BLOCK])[0], (0, 1), value=1).numpy(), np.random.default_rng(0)
    x = scipy.linalg.orth(x, 1e-6) * (len(x) / x.shape[1]) ** 0.5

    def most(signed: np.ndarray) -> int:
        columns, zero = np.c_[np.ones(len(x)), signed].T[:, : 4 * x.shape[1]], np.eye(x.shape[1] + 1)[0]
        counts = range(1, columns.shape[1] + 1)
        return bisect.bisect(counts, False, key=lambda n: scipy.optimize.nnls(columns[:, :n], zero)[1] < 1e-8)

    return np.mean([most(rng.permutation(x) * rng.choice([-1, 1], (len(x), 1))) for _ in range(trials)])
