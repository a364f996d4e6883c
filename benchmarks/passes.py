"""A forward pass, and a forward and backward one, against frozen, folded PyTorch in its faster memory layout."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import transformers as hub

import kq
from benchmarks import twins
from benchmarks.harness import THREADS, Row, race


def compared(job: str, model: kq.Model, net: torch.nn.Module, x: np.ndarray, target: float) -> Iterator[Row]:
    cotangent = np.random.default_rng(0).standard_normal(model.predict(x).shape, np.float32)
    layouts = [torch.contiguous_format, torch.channels_last][: 2 if x.ndim == 4 else 1]
    nets = {one: twins.folded(copy.deepcopy(net)).requires_grad_(False).to(memory_format=one) for one in layouts}

    @torch.inference_mode()
    def forward(layout: torch.memory_format) -> torch.Tensor:
        return nets[layout](torch.from_numpy(x).contiguous(memory_format=layout))

    def both(layout: torch.memory_format) -> torch.Tensor:
        inputs = torch.from_numpy(x).contiguous(memory_format=layout).requires_grad_()
        nets[layout](inputs).backward(torch.from_numpy(cotangent))
        return inputs.grad

    for kind, ours, theirs, aim in [
        ("Forward", partial(model.predict, x), forward, 1.3),
        ("Forward and backward", partial(model.gradient, x, cotangent), both, target),
    ]:
        expected = theirs(layouts[0]).numpy()
        assert np.linalg.norm(ours() - expected) < 0.02 * np.linalg.norm(expected), job
        seconds, *baselines = race(ours, *(partial(theirs, layout) for layout in layouts))
        yield Row(f"{kind}, {job}", seconds / len(x), min(baselines) / len(x), "PyTorch", aim)


class Logits(torch.nn.Module):
    """A hub model as a function from its float input to its logits."""

    def __init__(self, net: torch.nn.Module, argument: str = "pixel_values") -> None:
        super().__init__()
        self.net, self.argument = net, argument

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(**{self.argument: x}).logits


class Recurrent(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = torch.nn.LSTM(128, 256, batch_first=True), torch.nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(x)[0][:, -1])


def run() -> Iterator[Row]:
    torch.manual_seed(0)

    def normal(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    for name, batch, target in [
        ("microsoft/resnet-18", 4, 1.5),
        ("microsoft/resnet-50", 4, 1.5),
        ("google/vit-base-patch16-224", 2, 1),
    ]:
        net = Logits(hub.AutoModelForImageClassification.from_pretrained(name))
        yield from compared(
            name.split("/")[1], kq.load(f"hf:{name}"), net, normal(batch * THREADS, 3, 224, 224), target
        )

    depthwise = Logits(hub.MobileNetV2ForImageClassification(hub.MobileNetV2Config()))
    for conv in (module for module in depthwise.modules() if isinstance(module, torch.nn.Conv2d)):
        torch.nn.init.normal_(conv.weight, std=1.2 * conv.weight[0].numel() ** -0.5)  # neither vanishing nor chaotic
    bert = Logits(hub.BertForSequenceClassification.from_pretrained("google-bert/bert-base-uncased"), "inputs_embeds")
    for job, net, x, target in [
        ("MobileNetV2, random weights", depthwise, normal(4 * THREADS, 3, 224, 224), 1.5),
        ("BERT at 128 tokens", bert, 0.05 * normal(2 * THREADS, 128, 768), 1),
        ("LSTM, 64 steps of width 256", Recurrent(), normal(32 * THREADS, 64, 128), 1),
    ]:
        yield from compared(job, kq.load(net, example=x[:2]), net, x, target)
