"""The measured networks in PyTorch, at its fastest: frozen, channels last, and batch normalisation folded away."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import kq
from benchmarks.harness import THREADS
from models import garments


def folded(net: nn.Module) -> nn.Module:
    """Folds each batch normalisation into the convolution before it, in place."""
    for module in list(net.eval().modules()):
        for (first, convolution), (second, norm) in itertools.pairwise(list(module.named_children())):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(module, first, fuse_conv_bn_eval(convolution, norm))
                setattr(module, second, nn.Identity())
    return net


class Twin:
    """A network with a kq model's weights. Its blocks end on that model's default layers, and go by their names."""

    def __init__(self, model: kq.Model, net: nn.Module, blocks: Sequence[nn.Module], batch: int, fold: bool) -> None:
        torch.set_num_threads(THREADS)
        weights = {name: torch.tensor(weight) for name, weight in model.weights.items()}
        assert not net.eval().load_state_dict(weights, strict=False).missing_keys
        net = folded(net) if fold else net
        self.whole = net.requires_grad_(False).to(memory_format=torch.channels_last)  # it keeps the weights' names
        self.net, self.layers, self.batch = nn.Sequential(*blocks).eval(), model.select(), batch

    def up_to(self, layer: str) -> nn.Sequential:
        return self.net[: self.layers.index(layer) + 1]

    @torch.no_grad()
    def activations(self, x: torch.Tensor, layers: Sequence[str]) -> list[torch.Tensor]:
        found: dict[str, list[torch.Tensor]] = {layer: [] for layer in layers}
        for values in x.split(self.batch):
            for name, block in zip(self.layers, self.up_to(layers[-1]), strict=False):
                values = block(values)
                found.get(name, []).append(values)
        return [torch.cat(parts) for parts in found.values()]

    def pooled(self, x: torch.Tensor, layers: Sequence[str]) -> list[torch.Tensor]:
        return [values.mean((2, 3)).double() for values in self.activations(x, layers)]

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self.activations(x, self.layers[-1:])[0]


def resnet18(model: kq.Model) -> Twin:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": model.signature.n_classes}
    net = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    blocks = [net.resnet.embedder, *net.resnet.encoder.stages, nn.Sequential(net.resnet.pooler, net.classifier)]
    return Twin(model, net, blocks, batch=8, fold=True)


def demo(model: kq.Model, fold: bool = True) -> Twin:
    net = garments.network(0)
    return Twin(model, net, list(net), batch=64, fold=fold)


def pictures(data: kq.Samples, order: Sequence[int] | None = None) -> torch.Tensor:
    """All the inputs as one tensor, decoded on every core as a DataLoader would."""
    with ThreadPoolExecutor(THREADS) as pool:
        return torch.from_numpy(np.concatenate([batch.main for batch in pool.map(data.batch, data.groups(8, order))]))
