"""The noise measures at their defaults, with compiling, against Adam in PyTorch run to the same score.

Adam is stopped in hindsight, just where it draws level, and pays nothing for the scoring that shows this.
`python -m benchmarks.noise` tunes it for each layer, on other samples than those of the race.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from transformers import AutoTokenizer, BertModel

import kq
from benchmarks import twins, words
from benchmarks.adam import GAUGING, Adam, Problem, WordProblem, scorer, tuned
from benchmarks.harness import RESNET18, Row, assets, pets, timed
from models import garments

PICTURES, TUNING_PICTURES = [20, 45, 70, 95, 115, 135, 160, 185], [10, 60, 110, 180]  # positions in the pets
CHECKPOINTS, SCENES, BLOCK = 10, 64, "block2"
LOOKS, PATIENCE = 1.5, 8  # Adam is scored at so many times the passes, and given up at so many times kq's
TUNED = {
    "resnet.embedder": Adam(rate=0.05, decay=0.25, momentum=0.0, detail=0.3, averaging=1.5),
    "resnet.encoder.stages.0": Adam(rate=0.05, decay=0.25, momentum=0.0, detail=0.1, averaging=3),
    "resnet.encoder.stages.1": Adam(rate=0.1, decay=0.25, momentum=0.0, detail=0.1, averaging=3),
    "resnet.encoder.stages.2": Adam(rate=0.2, decay=0.25, momentum=0.5, detail=0, averaging=8),
    "resnet.encoder.stages.3": Adam(rate=0.2, decay=0, momentum=0.5, detail=0, averaging=8),
    "classifier": Adam(rate=0.2, decay=0, momentum=0.8, detail=0, averaging=8),
    "block2": Adam(rate=0.2, decay=0.25, momentum=0.5, detail=0.1, averaging=3),
    "bert.encoder.layer.0": Adam(rate=0.2, decay=0.25, momentum=0.0, detail=0.3, averaging=3),
    "bert.encoder.layer.3": Adam(rate=0.1, decay=0, momentum=0.0, detail=0.3, averaging=3),
    "bert.encoder.layer.7": Adam(rate=0.1, decay=0, momentum=0.0, detail=0.3, averaging=3),
}


class Contest(NamedTuple):
    kq_passes: float
    passes: float
    seconds: float
    is_level: bool

    def __str__(self) -> str:
        return f"{self.kq_passes:.0f} to {'' if self.is_level else 'over '}{self.passes:.0f}"


def contest(problem: Problem, adam: Adam, report: kq.Report, metric: str, layer: str, model: str = "") -> Contest:
    """Adam's passes and time to the score of the report's answer. Between two looks they are interpolated."""
    sigma, passes = (report.array(metric, name, layer, model or None) for name in ("sigma", "passes"))
    score, steps = scorer(problem), adam.steps(problem)
    goal = score(np.log(sigma / problem.scale))
    adam.solve(problem, 2 * problem.draws)  # warms PyTorch up
    seconds = timed(lambda: problem.measure(problem.start(), GAUGING))[0]  # to scale its answer to the budget
    looks = []
    for t in itertools.count(1):
        spent, levels = timed(lambda: next(steps).numpy(force=True))  # waits for a GPU
        seconds, drawn = seconds + spent, t * problem.draws
        if drawn >= (LOOKS * looks[-1][1] if looks else passes.mean() / 4):
            looks.append((score(levels), drawn, seconds))
            if looks[-1][0] >= goal or drawn >= PATIENCE * passes.mean():
                break
    scores, *costs = zip(*looks[-2:] if looks[-1][0] >= goal else looks[-1:], strict=True)
    return Contest(passes.mean(), *(np.interp(goal, scores, cost) for cost in costs), scores[-1] >= goal)


def summed(job: str, seconds: float, contests: list[Contest]) -> Row:
    note = f"kq's passes to Adam's: {', '.join(map(str, contests))}"
    return Row(job, seconds, sum(one.seconds for one in contests), "tuned Adam", 3, note)


def photographs(positions: list[int]) -> tuple[kq.Model, dict[str, Problem]]:
    model = kq.load(RESNET18)
    x, twin = twins.pictures(pets().prepare(model.signature), positions), twins.resnet18(model)
    return model, {layer: Problem(twin.up_to(layer), x, float(x.std()), twin.batch) for layer in model.select()}


def checkpoints(scenes: range) -> tuple[dict[str, kq.Model], dict[str, Problem]]:
    net, template, models = garments.network(0), kq.load(kq.demo.MODEL), {}
    x = twins.pictures(kq.demo.data().prepare(template.signature), scenes)
    training = garments.read_garments(garments.FASHION_MNIST, "train").take(np.arange(3000))
    for _ in garments.train(net, training, CHECKPOINTS, 0):
        state = {name: value.numpy().copy() for name, value in net.state_dict().items() if name in template.weights}
        models[f"epoch{len(models)}"] = template.with_weights(state)
    nets = {name: twins.demo(model) for name, model in models.items()}
    return models, {name: Problem(twin.up_to(BLOCK), x, float(x.std()), twin.batch) for name, twin in nets.items()}


def sentences(first: int) -> tuple[list[str], dict[str, Problem]]:
    tokenizer, net = AutoTokenizer.from_pretrained(words.BERT), BertModel.from_pretrained(words.BERT)
    texts = pd.read_csv(assets() / "data/sst2/labels.csv")["text"]
    texts = [text for text in texts if len(tokenizer(text).input_ids) == words.TOKENS][first:][: words.SENTENCES]
    x = net.eval().requires_grad_(False).embeddings.word_embeddings(torch.tensor(tokenizer(texts).input_ids))
    layers = {f"bert.encoder.layer.{depth}": partial(words.hidden, net, depth=depth) for depth in words.DEPTHS}
    return texts, {name: WordProblem(features, x, float(x.std()), 32) for name, features in layers.items()}


def run() -> Iterator[Row]:
    torch.manual_seed(0)
    model, problems = photographs(PICTURES)
    x = next(iter(problems.values())).x.numpy()
    seconds, report = timed(lambda: kq.measure(model, x, "sid"))
    contests = [contest(problem, TUNED[layer], report, "sid", layer) for layer, problem in problems.items()]
    yield summed(f"`sid`, ResNet-18's six layers, {len(x)} photographs", seconds, contests)

    models, problems = checkpoints(range(SCENES))
    x = next(iter(problems.values())).x.numpy()
    seconds, report = timed(lambda: kq.timeline(models, x, "sid", layers=BLOCK))
    contests = [contest(problem, TUNED[BLOCK], report, "sid", BLOCK, name) for name, problem in problems.items()]
    yield summed(f"`sid`, ten checkpoints of the demo's network, {SCENES} scenes", seconds, contests)

    (texts, problems), model = sentences(0), kq.load(f"hf:{words.BERT}")
    seconds, report = timed(lambda: kq.measure(model, texts, "word_information", layers=list(problems)))
    contests = [contest(one, TUNED[layer], report, "word_information", layer) for layer, one in problems.items()]
    yield summed(f"`word_information`, three layers of BERT, {len(texts)} sentences", seconds, contests)


if __name__ == "__main__":
    middle = {BLOCK: checkpoints(range(SCENES, SCENES + 16))[1][f"epoch{CHECKPOINTS // 2}"]}
    for group, passes in [(photographs(TUNING_PICTURES)[1], 24), (middle, 128), (sentences(words.SENTENCES)[1], 16)]:
        for name, problem in group.items():
            print(f'    "{name}": {tuned(problem, passes)},', flush=True)
