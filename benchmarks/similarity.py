"""cka between all the blocks of ResNet-18 and of a pruned copy, against ckatorch. Both sides run the networks."""

from collections.abc import Iterator

import numpy as np
import torch

import kq
from benchmarks import peers, twins
from benchmarks.harness import RESNET18, Row, pets, timed

SAMPLES = 128
BLOCKS = "resnet.encoder.stages.?.layers.?"


def run() -> Iterator[Row]:
    model = kq.load(RESNET18)
    x = twins.pictures(pets(SAMPLES).prepare(model.signature))
    halved = {name: w * (abs(w) > np.median(abs(w))) for name, w in model.weights.items() if "convolution" in name}
    models = {"whole": model, "pruned": model.with_weights(halved)}
    whole, pruned = map(twins.resnet18, models.values())

    def ours(count: int) -> np.ndarray:
        return kq.compare(models, x[:count].numpy(), "cka", layers=BLOCKS).table.value.to_numpy()

    def blocks(twin: twins.Twin, count: int) -> list[torch.Tensor]:
        found: dict[object, list[torch.Tensor]] = {twin.whole.get_submodule(name): [] for name in model.select(BLOCKS)}
        hooks = [module.register_forward_hook(lambda module, _, y: found[module].append(y)) for module in found]
        twin.logits(x[:count])
        for hook in hooks:
            hook.remove()
        return [torch.cat(parts) for parts in found.values()]

    def theirs(count: int) -> np.ndarray:
        return peers.cka(blocks(pruned, count), blocks(whole, count))

    ours(5), theirs(5)
    (seconds, found), (baseline, expected) = timed(lambda: ours(SAMPLES)), timed(lambda: theirs(SAMPLES))
    note = f"they differ by at most {np.abs(found - expected).max():.0e}"
    job = f"`cka`, {len(found)} block pairs of two ResNet-18s, {SAMPLES} photographs"
    yield Row(job, seconds, baseline, "ckatorch", 2, note)
