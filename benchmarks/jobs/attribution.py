"""The baselines of kq-attribution."""

import itertools
import math

import numpy as np
import scipy
import torch
from torch import nn
from torch.nn import functional

import kq
from benchmarks.harness import LAST_STAGE
from benchmarks.jobs.subjects import BLOCK, Job, Subject, orange_skin, pets, scenes

CHANNELS = list(range(6))


@Job(pets, (10, 100), [], "map", 0.02)
def saliency(s: Subject) -> np.ndarray:
    parts = [part.requires_grad_() for part in s.x.split(s.twin.batch)]
    return torch.cat([torch.autograd.grad(s.twin.net(x).amax(1).sum(), x)[0].abs().amax(1) for x in parts]).numpy()


@Job(pets, (20, 200), [LAST_STAGE], "map", 1e-3)
def gradcam(s: Subject) -> np.ndarray:
    [features] = s.twin.activations(s.x, [LAST_STAGE])
    [slopes] = torch.autograd.grad(s.twin.net[-1](features.requires_grad_()).amax(1).sum(), features)
    return (slopes.mean((2, 3), keepdim=True) * features.detach()).sum(1).relu().numpy()


@Job(scenes, (3, 30), [], "strength", 1e-3)
def interactions(s: Subject, players: int = 9) -> float:
    """Each pair's Shapley interaction index is a fixed weighted sum of the values of all the coalitions."""
    present = np.arange(2**players)[:, None] >> np.arange(players) & 1
    inside = present[:, list(itertools.combinations(range(players), 2))].sum(axis=2)
    others = present.sum(axis=1, keepdims=True) - inside
    weights = (-1) ** inside * scipy.special.beta(others + 1, players - others - 1)
    cells = kq.Units.of(s.x.shape[1:], ["channel", "spatial", "spatial"], 3)
    masks, absent = torch.from_numpy(cells.expand(present > 0)), s.x.mean()
    values = [s.twin.logits(x.where(masks, absent)) for x in s.x]
    return np.mean([np.sqrt(np.mean((own[:, own[-1].argmax()].numpy() @ weights) ** 2)) for own in values])


@Job(scenes, (8, 80), [], "largest", 0.15)
def prediction_difference(s: Subject, grid: int = 8, draws: int = 4, margin: int = 2) -> float:
    """For pictures of one channel. Each cell is drawn from a Gaussian over patches, given the margin around it."""
    size, cell = s.x.shape[2], s.x.shape[2] // grid
    side, starts = cell + 2 * margin, torch.arange(0, size, cell)
    windows = s.x[:, 0].unfold(1, side, 1).unfold(2, side, 1)
    patches = windows[*(torch.randint(count, (2048,)) for count in windows.shape[:3])].flatten(1).double()
    mean, precision = patches.mean(0), (patches.T.cov() + 1e-3 * patches.var(0).diag()).inverse()
    changed, fits = s.x[:, None, None].repeat(1, grid**2, draws, 1, 1, 1), {}
    for number, (top, left) in enumerate(itertools.product(starts.tolist(), repeat=2)):
        down, across = (min(max(at - margin, 0), size - side) for at in (top, left))
        inside = torch.arange(side**2).view(side, side)[top - down :, left - across :][:cell, :cell].flatten()
        if (key := int(inside[0])) not in fits:
            covariance = precision[inside][:, inside].inverse()
            fits[key] = precision[:, inside] @ covariance, torch.linalg.cholesky(covariance).T
        patch, (pull, factor) = windows[:, down, across].flatten(1), fits[key]
        noise = torch.randn(len(patch), draws // 2, cell**2).double() @ factor
        drawn = (patch[:, inside] - (patch - mean) @ pull)[:, None] + torch.cat([noise, -noise], 1)
        changed[:, number, :, 0, top : top + cell, left : left + cell] = drawn.unflatten(2, (cell, cell))
    before, classes = s.twin.logits(s.x).double().softmax(1).max(1)
    after = s.twin.logits(changed.flatten(0, 2)).double().softmax(1).view(len(s.x), grid**2, draws, -1).mean(2)
    return float((before.logit() - after[range(len(s.x)), :, classes].amin(1).logit()).mean() / math.log(2))


@Job(scenes, (26, 256), [], "map", 1e-3)
def pattern(s: Subject) -> np.ndarray:
    """One pass gathers each layer's sums. The next goes back through the patterns."""
    twin, x = s.twin, s.x
    layers = [module for module in twin.net.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    sums: dict[nn.Module, list] = {layer: [0] * 4 for layer in layers}

    def products(layer: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if isinstance(layer, nn.Linear):
            return y.T @ x
        return nn.grad.conv2d_weight(x, (y.shape[1], *layer.weight.shape[1:]), y, layer.stride, layer.padding)

    def gather(layer: nn.Module, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        total = products(layer, inputs[0].sum(0, keepdim=True), torch.ones_like(y[:1, :1]))
        terms = y[:, 0].numel(), total, y.sum([0, *range(2, y.ndim)]), products(layer, inputs[0], y)
        sums[layer] = [before + term for before, term in zip(sums[layer], terms, strict=True)]

    hooks = [layer.register_forward_hook(gather) for layer in layers]
    twin.logits(x)
    for hook in hooks:
        hook.remove()
    own, patterns = [layer.weight.clone() for layer in layers], []
    for layer, (count, inputs, outputs, both) in sums.items():
        covariance = both - inputs * outputs.view(-1, *[1] * (both.ndim - 1)) / count
        variance = (covariance * layer.weight).sum(list(range(1, both.ndim)), keepdim=True)
        patterns.append(torch.empty_like(layer.weight).copy_(covariance / variance.where(variance > 0, torch.inf)))
    maps = []
    for batch in x.split(twin.batch):
        score = twin.net(batch := batch.clone().requires_grad_()).amax(1).sum()
        for layer, array in zip(layers, patterns, strict=True):
            layer.weight.data.copy_(array)
        maps.append(torch.autograd.grad(score, batch)[0].abs().amax(1))
        for layer, array in zip(layers, own, strict=True):
            layer.weight.data.copy_(array)
    return torch.cat(maps).numpy()


@Job(orange_skin, (100, 1000), [], "map", 0.05, score=lambda kept: kept[:, :4].mean())
def l2x(s: Subject, k: int = 4, steps: int = 300, rows: int = 128) -> np.ndarray:
    """The authors' selector, trained as kq trains its own: against the model itself, for as many steps and rows."""
    selector = nn.Sequential(nn.Linear(10, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    optimiser, wanted = torch.optim.Adam(selector.parameters(), 1e-3, fused=True), s.twin(s.x).sigmoid()
    for chosen in torch.randint(len(s.x), (steps, rows)):
        mask = functional.gumbel_softmax(selector(s.x[chosen]).expand(k, -1, -1), tau=0.5).amax(0)
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(s.twin(s.x[chosen] * mask), wanted[chosen]).backward()
        optimiser.step()
    return (selector(s.x).argsort(1, descending=True).argsort(1) < k).numpy()


@Job(scenes, (20, 200), [BLOCK], "excitation", None, options={"channels": CHANNELS, "match": False})
def exemplars(s: Subject, steps: int = 64) -> float:
    """The top samples, and lucent's Adam on a spectrum, for inputs as far from the mean as the samples are."""
    [features], size, net = s.twin.activations(s.x, [BLOCK]), s.x.shape[2:], s.twin.up_to(BLOCK)
    features.amax((2, 3)).topk(5, dim=0)
    means, middle, radius = features[:, CHANNELS].mean((2, 3)), s.x.mean(), s.x.std() * s.x[0].numel() ** 0.5
    scale = 1 / torch.hypot(torch.fft.fftfreq(size[0])[:, None], torch.fft.rfftfreq(size[1])).clamp(1 / max(size))
    spectrum = (0.01 * torch.randn(len(CHANNELS), s.x.shape[1], *scale.shape, 2)).requires_grad_()
    optimiser = torch.optim.Adam([spectrum], 0.05, fused=True)
    for _ in range(steps):
        way = functional.normalize(torch.fft.irfft2(torch.view_as_complex(spectrum) * scale, size), dim=(1, 2, 3))
        reached = net(middle + radius * way)[range(len(CHANNELS)), CHANNELS].mean((1, 2))
        optimiser.zero_grad()
        (-reached.mean()).backward()
        optimiser.step()
    return float(((reached.detach() - means.amax(0)) / means.std(0, correction=0)).mean())
