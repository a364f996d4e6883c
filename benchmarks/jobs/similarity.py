"""The baselines of kq-similarity. Each sets two layers against both, and gives the mean over the four pairs."""

import math

import numpy as np
import torch

from benchmarks.jobs.subjects import STAGES, Job, Subject, pets
from kq import fitting


@Job(pets, (20, 200), STAGES, "cka", 1e-4)
def cka(s: Subject) -> float:
    n, kernels = len(s.x), []
    for features in s.twin.activations(s.x, STAGES):
        x = features.permute(0, 2, 3, 1).flatten(1)
        gram = (x @ x.T).double().fill_diagonal_(0)
        sums = gram.sum(0) / (n - 2)
        kernel = (gram - sums - sums[:, None] + sums.sum() / (n - 1)).fill_diagonal_(0).flatten()
        kernels.append(kernel / kernel.norm())
    return np.mean([a @ b for a in kernels for b in kernels])


@Job(pets, (20, 200), STAGES, "correlation", 1e-4)
def cca(s: Subject) -> float:
    centred = [x - x.mean(0) for x in s.twin.pooled(s.x, STAGES)]
    bases = [torch.linalg.eigh(x @ x.T).eigenvectors[:, -min(20, len(x) // 5) :] for x in centred]
    return np.mean([torch.linalg.svdvals(a.T @ b).mean() for a in bases for b in bases])


@Job(pets, (20, 200), STAGES, "order_2", 1e-3)
def consistency(s: Subject) -> float:
    """The share that the best of three kernels rebuilds."""
    order, train, shares = fitting.shuffled(s.ids), min(1500, len(s.x) * 3 // 4), []
    layers = [x[order] - x[order[:train]].mean(0) for x in s.twin.pooled(s.x, STAGES)]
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
    return np.mean(shares)
