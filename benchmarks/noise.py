"""The noise measures at their defaults, with compiling, against Adam in PyTorch run to the same score.

Adam is stopped in hindsight, just where it draws level, and pays nothing for the scoring that shows this.
`python -m benchmarks.noise` tunes it for each layer, on other samples than those of the race.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from transformers import AutoTokenizer, BertModel

import kq
from benchmarks import twins, words
from benchmarks.adam import GAUGING, TUNED, Adam, Problem, WordProblem, scorer, tuned
from benchmarks.harness import RESNET18, Row, assets, pets, timed
from models import garments

PICTURES, TUNING_PICTURES = [20, 45, 70, 95, 115, 135, 160, 185], [10, 60, 110, 180]  # positions in the pets
CHECKPOINTS, SCENES, BLOCK = 10, 64, "block2"
LOOKS, PATIENCE = 1.5, 8  # Adam is scored at so many times the passes, and given up at so many times kq's
HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


class Contest(NamedTuple):
    kq_passes: float
    passes: float
    seconds: float
    is_level: bool

    def __str__(self) -> str:
        return f"{self.kq_passes:.0f} to {'' if self.is_level else 'over '}{self.passes:.0f}"


def contests(problem: Problem, report: kq.Report, layer: str, model: str | None = None) -> dict[str, Contest]:
    """Against the report's answer, in each precision that the processor is quick in. All are scored in float32."""
    [metric], score = report.metrics, scorer(problem)
    sigma, passes = (report.array(metric, name, layer, model) for name in ("sigma", "passes"))
    versions = {"float32": problem} | ({"bfloat16": problem.in_bfloat16()} if HAS_BFLOAT16 else {})
    goal = score(np.log(sigma / problem.scale))
    return {name: contest(one, TUNED[layer], score, goal, passes.mean()) for name, one in versions.items()}


def contest(problem: Problem, adam: Adam, score: Callable[..., float], goal: float, kq_passes: float) -> Contest:
    """Adam's passes and time to a score. Between two looks they are interpolated."""
    adam.solve(problem, 2 * problem.draws)  # warms PyTorch up
    seconds = timed(lambda: problem.measure(problem.start(), GAUGING))[0]  # to scale its answer to the budget
    steps, looks = adam.steps(problem), []
    for drawn in itertools.count(problem.draws, problem.draws):
        spent, levels = timed(lambda: next(steps).numpy(force=True))  # waits for a GPU
        seconds += spent
        if drawn >= (LOOKS * looks[-1][1] if looks else kq_passes / 4):
            looks.append((score(levels), drawn, seconds))
            if (is_level := looks[-1][0] >= goal) or drawn >= PATIENCE * kq_passes:
                break
    scores, *costs = zip(*looks[-2 if is_level else -1 :], strict=True)
    return Contest(kq_passes, *(np.interp(goal, scores, cost) for cost in costs), is_level)


def summed(job: str, seconds: float, parts: list[dict[str, Contest]]) -> Iterator[Row]:
    for precision in parts[0]:
        each = [part[precision] for part in parts]
        note = f"kq's passes to Adam's: {', '.join(map(str, each))}"
        yield Row(job, seconds, sum(one.seconds for one in each), f"tuned Adam in {precision}", 3, note)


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
    layers = {f"bert.encoder.layer.{depth}": words.UpTo(net, depth) for depth in words.DEPTHS}
    return texts, {name: WordProblem(part, x, float(x.std()), 32) for name, part in layers.items()}


def run() -> Iterator[Row]:
    torch.manual_seed(0)
    model, problems = photographs(PICTURES)
    x = next(iter(problems.values())).x.numpy()
    seconds, report = timed(lambda: kq.measure(model, x, "sid"))
    parts = [contests(problem, report, layer) for layer, problem in problems.items()]
    yield from summed(f"`sid`, ResNet-18's six layers, {len(x)} photographs", seconds, parts)

    models, problems = checkpoints(range(SCENES))
    x = next(iter(problems.values())).x.numpy()
    seconds, report = timed(lambda: kq.timeline(models, x, "sid", layers=BLOCK))
    parts = [contests(problem, report, BLOCK, name) for name, problem in problems.items()]
    yield from summed(f"`sid`, ten checkpoints of the demo's network, {SCENES} scenes", seconds, parts)

    (texts, problems), model = sentences(0), kq.load(f"hf:{words.BERT}")
    seconds, report = timed(lambda: kq.measure(model, texts, "word_information", layers=list(problems)))
    parts = [contests(problem, report, layer) for layer, problem in problems.items()]
    yield from summed(f"`word_information`, three layers of BERT, {len(texts)} sentences", seconds, parts)


if __name__ == "__main__":
    middle = {BLOCK: checkpoints(range(SCENES, SCENES + 16))[1][f"epoch{CHECKPOINTS // 2}"]}
    for group, passes in [(photographs(TUNING_PICTURES)[1], 24), (middle, 128), (sentences(words.SENTENCES)[1], 16)]:
        for name, problem in group.items():
            print(f'    "{name}": {tuned(problem, passes)},', flush=True)
