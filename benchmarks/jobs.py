"""What `every_metric` times: for each metric a model, a number of samples, and a baseline for the same answer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pandas as pd
import torch
from torch.nn import functional

import kq
from benchmarks import in_torch, net2vec, peers, regional_points, ru, schedules, twins, words
from benchmarks.harness import LAST_STAGE, assets
from kq import fitting
from kq.metrics.gmi.dependence import clouds
from kq.metrics.net2vec.concepts import ConceptMaps, runs_of
from models import breeds

STAGES, BLOCK, TAU = ["resnet.encoder.stages.2", LAST_STAGE], "block2", 0.85
Tensors = dict[str, torch.Tensor]  # the inputs, and any labels, masks and concepts


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path | str | list[Path]  # a list is a training run
    tensors: Tensors


@dataclass(frozen=True)
class Job:
    subject: Subject
    samples: int  # of the small run
    layers: Sequence[str]
    answer: str  # a quantity, whose rows are averaged, or an array
    tolerance: float | None  # None where the baseline's answer has another definition
    against: str
    baseline: Callable[[Tensors], Any]  # it gives `answer`
    options: dict[str, Any] = field(default_factory=dict)
    score: Callable[[Tensors, np.ndarray], float] | None = None  # of both sides' arrays, outside the timing


def on_pets(folder: Path) -> dict[str, Job]:
    """The metrics that take a pass or two a sample, on ResNet-18 with a head for three breeds."""
    path, pets = folder / "breeds.onnx", assets() / "data/pets"
    ir.save(breeds.build(pets), path)
    model = kq.load(path)
    data, twin = breeds.breeds(pets).prepare(model.signature), twins.resnet18(model)
    order = fitting.shuffled(data.ids)
    x, labels = twins.pictures(data, order), torch.from_numpy(data.model_labels()[order])
    job, predicted = (
        functools.partial(Job, Subject("ResNet-18", path, {"x": x, "labels": labels})),
        twin.logits(x).argmax(1),
    )

    def accuracy(t: Tensors) -> float:
        return (twin.logits(t["x"]).argmax(1) == t["labels"]).float().mean().item()

    def gmi(t: Tensors) -> float:
        n, rng = len(t["x"]), np.random.default_rng(0)
        rows = np.argsort(_ids(t))[rng.permutation(n)]  # kq's own draws, so that the trees are the same
        ys, xs = (np.array_split(own.numpy()[rows], 8, axis=1) for own in twin.pooled(t["x"], STAGES))
        counts = [(tree[0], peers.crossing_edges(points)) for tree, points in clouds(xs, ys, True, 1, rng)]
        return 1 - 2 / n * np.mean([count for is_null, count in counts if not is_null])

    def regions(t: Tensors) -> float:
        return regional_points.direct(*twin.activations(t["x"], twin.layers[-2:]), t["labels"], TAU)

    def cka(t: Tensors) -> float:
        features = twin.activations(t["x"], STAGES)
        return peers.cka(features, features).mean()

    def cca(t: Tensors) -> float:
        return np.mean(peers.cca(twin.pooled(t["x"], STAGES), min(20, len(t["x"]) // 5)))

    def consistency(t: Tensors) -> float:
        return np.mean(in_torch.consistency(twin.pooled(t["x"], STAGES), fitting.shuffled(_ids(t))))

    def information(t: Tensors) -> float:
        return in_torch.input_information(*twin.pooled(t["x"], [LAST_STAGE]))

    def saliency(t: Tensors) -> np.ndarray:
        return peers.saliency(twin, t["x"], predicted[: len(t["x"])], twin.batch)

    def gradcam(t: Tensors) -> np.ndarray:
        return peers.gradcam(twin, t["x"], predicted[: len(t["x"])], twin.batch, LAST_STAGE)

    return {
        "success_rate": job(20, [], "accuracy", 1e-6, "PyTorch", accuracy),
        "gmi": job(20, STAGES, "dependency", 0.01, "scipy", gmi),
        "regional_points": job(20, [LAST_STAGE], "reliable_ratio", 0.05, "PyTorch", regions, {"tau": TAU}),
        "cka": job(20, STAGES, "cka", 1e-4, "ckatorch", cka),
        "cca": job(20, STAGES, "correlation", 1e-4, "scipy", cca),
        "consistency": job(20, STAGES, "order_2", 1e-3, "PyTorch", consistency),
        "information_plane": job(20, [LAST_STAGE], "input_information", 0.1, "PyTorch", information),
        "saliency": job(10, [], "map", 0.02, "Captum", saliency),
        "gradcam": job(20, [LAST_STAGE], "map", 1e-3, "Captum", gradcam),
    }


def on_scenes(folder: Path) -> dict[str, Job]:
    """The metrics that take many passes a sample, or need concepts or first weights, on the demo's network."""
    model, initial = kq.load(kq.demo.MODEL), _rewound(folder, 1)
    run = [_rewound(folder, 0.4), _rewound(folder, 0.2), kq.demo.MODEL]
    batch = kq.demo.data().prepare(model.signature).batch(range(1000))
    arrays = {"x": batch.main, "labels": batch.labels.astype(int), "masks": batch.masks, "concepts": batch.concepts}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    job, twin = functools.partial(Job, Subject("Demo", kq.demo.MODEL, tensors)), twins.demo(model)
    unfolded, first, earlier = twins.demo(model, fold=False), kq.load(initial), [twins.demo(kq.load(x)) for x in run]

    def sigma(t: Tensors) -> np.ndarray:
        return (t["x"].std() * in_torch.levels(twin, t["x"], BLOCK).exp()).numpy()

    def at_the_budget(t: Tensors, sigma: np.ndarray) -> float:
        scale = t["x"].std().item()
        return schedules.scorer(model, BLOCK, t["x"].numpy(), scale)(np.log(sigma / scale))

    def points(t: Tensors, twin: twins.Twin = twin) -> float:
        return in_torch.points(twin, t["x"], t["masks"], BLOCK).float().mean().item()

    def learning(t: Tensors) -> float:
        return [points(t, checkpoint) for checkpoint in earlier][-1]

    def reconstruction(t: Tensors) -> float:
        x, folds = t["x"], torch.from_numpy(fitting.folds(_ids(t), ru.FOLDS))
        decode = ru.direct(x, *twin.activations(x, [BLOCK]), folds)
        noise = functional.interpolate(torch.from_numpy(sigma(t)), x.shape[2:])
        noisy = (twin.activations(x + noise * torch.randn_like(x), [BLOCK])[0] for _ in range(4))
        squares = sum((decode(features, folds) - x).square() for features in noisy) / 4 / x.var()
        return functional.adaptive_avg_pool2d(squares, 16).log().mean().item() / 2 + kq.GAUSSIAN_ENTROPY

    def concepts(t: Tensors) -> float:
        [features], labels = twin.activations(t["x"], [BLOCK]), t["concepts"]
        found = ConceptMaps([*map(runs_of, labels.numpy())], labels.shape[1:]).concepts(_ids(t), {}, 0, None)
        fired = net2vec.fired(features)
        return np.mean([net2vec.iou(fired, labels, own, net2vec.sgd(fired, labels, own)) for own in found])

    def clever(t: Tensors) -> float:
        rivals = twin.logits(t["x"]).topk(3).indices[:, 1:].tolist()
        return np.mean([peers.clever(twin, x, own, 16, 8, 5) for x, own in zip(t["x"].numpy(), rivals, strict=True)])

    def interactions(t: Tensors) -> float:
        units = kq.Units.of(t["x"].shape[1:], model.signature.inputs[0].axes[1:], 3)
        return np.mean([peers.interaction_strength(twin, x, t["x"].mean(), units) for x in t["x"]])

    def sensitivity(t: Tensors) -> float:
        return in_torch.sensitivity(twin, t["x"])

    def stiffness(t: Tensors) -> float:
        return in_torch.stiffness(unfolded, t["x"], t["labels"])

    def criticality(t: Tensors) -> np.ndarray:
        return in_torch.criticality(unfolded, t["x"], t["labels"], BLOCK, first)

    return {
        "sid": job(20, [BLOCK], "sigma", 0.05, "Adam", sigma, score=at_the_budget),
        "knowledge_points": job(20, [BLOCK], "foreground", None, "Adam", points),
        "learning": Job(Subject("Demo, 3 checkpoints", run, tensors), 3, [BLOCK], "foreground", None, "Adam", learning),
        "ru": job(10, [BLOCK], "entropy", 0.1, "Adam, PyTorch", reconstruction),
        "net2vec": job(100, [BLOCK], "iou_combined", None, "SGD", concepts),
        "sensitivity": job(100, [], "jacobian", 1e-3, "PyTorch", sensitivity),
        "clever": job(2, [], "distance", 0.25, "ART", clever),
        "stiffness": job(50, [], "cosine", 1e-3, "torch.func", stiffness),
        "criticality": job(100, [BLOCK], "error", 0.01, "PyTorch", criticality, {"initial": str(initial)}),
        "interactions": job(3, [], "strength", 1e-3, "shapiq", interactions),
    }


def on_sentences(_: Path) -> dict[str, Job]:
    from transformers import AutoTokenizer, BertModel

    texts = pd.read_csv(assets() / "data/sst2/labels.csv")["text"].tolist()
    rows = AutoTokenizer.from_pretrained(words.BERT)(texts, truncation=True, max_length=words.TOKENS).input_ids
    ids = torch.tensor([row for row in rows if len(row) == words.TOKENS])
    net = BertModel.from_pretrained(words.BERT).eval().requires_grad_(False)

    def entropy(t: Tensors) -> float:
        return in_torch.word_entropy(net, t["x"], 0)

    subject = Subject(f"BERT, {words.TOKENS} tokens", f"hf:{words.BERT}", {"x": ids})
    return {"word_information": Job(subject, 2, ["*encoder.layer.0"], "entropy", 0.1, "Adam", entropy)}


def _ids(tensors: Tensors) -> list[str]:
    return [str(n) for n in range(len(tensors["x"]))]


def _rewound(folder: Path, share: float) -> Path:
    """The demo's network, with its filters moved this share of the way to random ones."""
    model, rng = onnx.load(kq.demo.MODEL), np.random.default_rng(0)
    for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4):
        trained = onnx.numpy_helper.to_array(tensor)
        moved = trained + share * (rng.normal(0, trained.std(), trained.shape) - trained)
        tensor.CopyFrom(onnx.numpy_helper.from_array(moved.astype(np.float32), tensor.name))
    onnx.save(model, path := folder / f"rewound {share}.onnx")
    return path
