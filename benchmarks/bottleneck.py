"""bottleneck on two ResNets, against PyTorch on kq's own short schedule. Both run only the layers after it."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import kq
from benchmarks import twins
from benchmarks.harness import RESNET18, Row, pets, race
from kq.metrics.bottleneck import LOWEST, MEMORY, MOMENTUM, RATE, START

LAYER, SAMPLES = "resnet.encoder.stages.1", 8
STEPS, BETA = 20, 10


def run() -> Iterator[Row]:
    yield row("ResNet-18", model := kq.load(RESNET18), twins.resnet18(model))
    yield row("ResNet-50", model := kq.load("hf:microsoft/resnet-50"), resnet50(model))


def row(name: str, model: kq.Model, twin: twins.Twin, samples: int = SAMPLES) -> Row:
    x, found = twins.pictures(pets(samples).prepare(model.signature)), {}

    def ours() -> None:
        found["ours"] = kq.measure(model, x.numpy(), "bottleneck", layers=LAYER).array("bottleneck", "kept")

    def theirs(at_once: int) -> None:
        found["theirs"] = in_torch(twin, x, at_once)

    seconds, *baselines = race(ours, partial(theirs, 2), partial(theirs, samples), rounds=3)
    alike = np.mean([np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(*found.values(), strict=True)])
    job, note = f"`bottleneck`, {name}, {samples} photographs", f"the maps correlate at {alike:.2f}"
    return Row(job, seconds, min(baselines), "PyTorch", 1, note)


def resnet50(model: kq.Model) -> twins.Twin:
    from transformers import ResNetConfig, ResNetForImageClassification

    net = ResNetForImageClassification(ResNetConfig(num_labels=model.signature.n_classes))
    blocks = [net.resnet.embedder, *net.resnet.encoder.stages, nn.Sequential(net.resnet.pooler, net.classifier)]
    return twins.Twin(model, net, blocks, batch=8, fold=True)


def in_torch(twin: twins.Twin, x: torch.Tensor, at_once: int) -> np.ndarray:
    """Each picture's map, with this many pictures in a batch."""
    [features], rest = twin.activations(x, [LAYER]), twin.net[twin.layers.index(LAYER) + 1 :]
    deviation, mean = torch.std_mean(features, (0, 2, 3), keepdim=True)
    taps = torch.softmax(-(torch.arange(-2.0, 3) ** 2) / 2, 0)
    kernel = torch.outer(taps, taps).repeat(features.shape[1], 1, 1, 1)

    def gate(logits: torch.Tensor, standard: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        share = functional.conv2d(functional.pad(logits.sigmoid(), [2] * 4, "reflect"), kernel, groups=len(kernel))
        return share, ((1 - share) ** 2 + (share * standard) ** 2 - 1) / 2 - torch.log(1 - share + 1e-7)

    maps = []
    for own in features.split(at_once):
        standard, answer = (own - mean) / deviation.clamp_min(1e-6), rest(own).argmax(1)
        logits = torch.full_like(own, START, requires_grad=True)
        optimiser = torch.optim.Adam([logits], betas=(MOMENTUM, MEMORY), eps=1e-12, fused=True)
        for step in range(STEPS):
            share, cost = gate(logits, standard)
            noisy = torch.randn(own.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2) * deviation + mean
            loss = functional.cross_entropy(rest(noisy.lerp(own, share)), answer)
            optimiser.zero_grad()
            (loss + BETA * cost.mean()).backward()
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            optimiser.step()
            logits.data.clamp_(min=LOWEST)
        maps.append(gate(logits.detach(), standard)[1].sum(1))
    return torch.cat(maps).numpy()
