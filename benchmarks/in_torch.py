"""Short, batched PyTorch versions of the measures that no installed library has. They give no intervals or pictures."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

import kq
from benchmarks import schedules, words
from benchmarks.twins import Twin

ADAM = {"rate": 0.1, "draws": 2, "marks": [128]}  # as tuned in the benchmark `sid`


def levels(twin: Twin, x: torch.Tensor, layer: str) -> torch.Tensor:
    """ln(sigma / scale) for each cell of the grid: (samples, 1, height, width)."""
    parts, scale = x.split(twin.batch // ADAM["draws"]), float(x.std())
    found = [next(schedules.adam(twin.up_to(layer), part.numpy(), scale, **ADAM)) for part in parts]
    return torch.from_numpy(np.concatenate(found))


def points(twin: Twin, x: torch.Tensor, masks: torch.Tensor, layer: str) -> torch.Tensor:
    """Each sample's knowledge points on the object."""
    found = levels(twin, x, layer).flatten(1)
    inside = functional.adaptive_avg_pool2d(masks.float(), schedules.GRID).flatten(1) > 0.5
    background = (found * ~inside).sum(1, keepdim=True) / (~inside).sum(1, keepdim=True)
    return ((background - found > 0.2) & inside).sum(1)


def word_entropy(net: torch.nn.Module, ids: torch.Tensor, depth: int, steps: int = 100, settled: int = 40) -> float:
    """The authors' objective, by Adam on ln sigma for all the sentences at once."""
    corpus = net.embeddings.word_embeddings(ids)
    clean, level = words.hidden(net, corpus, depth), torch.full((*ids.shape, 1), math.log(0.1), requires_grad=True)
    spread, scale = clean.flatten(0, 1).std(0, correction=0), corpus.std()
    optimiser, means = torch.optim.Adam([level], 0.1), []
    for _ in range(steps):
        optimiser.zero_grad()
        change = words.hidden(net, corpus + scale * level.exp() * torch.randn_like(corpus), depth) - clean
        ((change / spread).square().mean() - 0.1 * level.mean()).backward()
        optimiser.step()
        means.append(level.mean().item())
    return np.mean(means[-settled:]) + kq.GAUSSIAN_ENTROPY


def consistency(layers: Sequence[torch.Tensor], order: np.ndarray) -> list[float]:
    """For each pair of layers, the share that the best of three kernels rebuilds."""
    train, shares = min(1500, len(order) * 3 // 4), []
    layers = [x[order] - x[order[:train]].mean(0) for x in layers]
    for x in layers:
        kernel, fits = x @ x.T, []
        for _ in range(3):
            centred = kernel[:, :train] - kernel[:train, :train].mean(0)
            centred -= centred.mean(1, keepdim=True)
            values, vectors = torch.linalg.eigh(centred[:train])
            fits.append((values, vectors, centred[train:] @ vectors))
            kernel = kernel + kernel.diagonal()[:train].mean() / 4
            lengths = kernel.diagonal().outer(kernel.diagonal()).sqrt()
            angle = (kernel / lengths).clamp(-1, 1).arccos()
            kernel = lengths * (angle.sin() + (math.pi - angle) * angle.cos()) / math.pi
        for y in layers:
            tries = []
            for values, vectors, held_out in fits:
                along, damped = vectors.T @ y[:train], values + torch.logspace(-9, 3, 25)[:, None] * values[-1]
                freedom = (1 - values / damped).sum(1) - 1
                risks = (1 - values / damped) ** 2 @ along.square().sum(1) / freedom**2
                risk, best = risks.where(freedom > 1, math.inf).min(0)
                tries.append((risk, (y[train:] - held_out @ (along / damped[best, :, None])).square().sum()))
            shares.append(float(1 - min(tries)[1] / y[train:].square().sum()))
    return shares


def sensitivity(twin: Twin, x: torch.Tensor) -> float:
    """One forward pass serves the backward passes of all the classes."""
    norms = []
    for part in x.split(twin.batch):
        totals = twin.net(part.requires_grad_()).softmax(1).sum(0)
        squares = sum(torch.autograd.grad(total, part, retain_graph=True)[0].square() for total in totals)
        norms.append(squares.sum((1, 2, 3)).sqrt())
    return float(torch.cat(norms).mean())


def stiffness(twin: Twin, x: torch.Tensor, labels: torch.Tensor) -> float:
    """The mean cosine, from whole gradients."""

    def loss(weights: dict[str, torch.Tensor], one: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(torch.func.functional_call(twin.whole, weights, one[None])[0].double(), label)

    each = torch.vmap(torch.func.grad(loss), (None, 0, 0), chunk_size=twin.batch)
    gradients = each(dict(twin.whole.named_parameters()), x, labels).values()
    directions = functional.normalize(torch.cat([own.flatten(1) for own in gradients], 1), eps=1e-30)
    return float((directions @ directions.T).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1)))


@torch.no_grad()
def criticality(twin: Twin, x: torch.Tensor, labels: torch.Tensor, layer: str, initial: kq.Model) -> np.ndarray:
    """The errors of kq's search, on its noise. Each pass starts from the features before the block."""
    depth, names = twin.layers.index(layer), initial.learned(layer)
    parts, weights = twin.activations(x, [twin.layers[depth - 1]])[0].split(twin.batch), twin.whole.state_dict()
    start, end = (
        torch.cat([torch.tensor(np.array(own[name])).flatten() for name in names]) for own in (initial.weights, weights)
    )
    noise = torch.tensor(np.array([np.random.default_rng([0, n]).standard_normal(len(end), "f4") for n in range(3)]))

    def wrong(flat: torch.Tensor) -> torch.Tensor:
        for name, values in zip(names, flat.split([weights[name].numel() for name in names]), strict=True):
            weights[name].copy_(values.view(weights[name].shape))
        return (torch.cat([twin.net[depth:](part) for part in parts]).argmax(1) != labels).float()

    trained, errors = wrong(end), np.full((5, 10), np.nan)
    for row, alpha in zip(errors, np.linspace(0, 1, 5), strict=True):
        centre = start.lerp(end, alpha)
        found = trained if alpha == 1 else wrong(centre)
        row[0] = found.mean()
        for level in range(9 if alpha else 0):
            if (found - trained).mean() > 0.05 + 2 * (found - trained).std(correction=0) / len(x) ** 0.5:
                break
            sigma = 2.0 ** (level - 5) * end.square().mean().sqrt()
            found = torch.stack([wrong(centre + sigma * draw) for draw in noise]).mean(0)
            row[level + 1] = found.mean()
    wrong(end)
    return errors


def input_information(features: torch.Tensor, noise: float = 0.5, draws: int = 4) -> float:
    x = features / (noise * features.var(0, correction=0).sum().sqrt())
    density = -torch.cdist(x + torch.randn(draws, *x.shape), x[None]).square() / 2
    return float(density.log_softmax(2).diagonal(0, 1, 2).mean()) + math.log(len(x))
