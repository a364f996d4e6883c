"""Runs the tests that are marked cuda, and then times the GPU against PyTorch on it, and against this machine's CPU."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import kq
from benchmarks import twins
from benchmarks.adam import GRID, Problem
from benchmarks.harness import LAST_STAGE, RESNET18, THREADS, Row, pets, race, timed
from benchmarks.noise import contests, summed
from kq.model import rebuilt
from kq.runtime import driver

PICTURES, SCENES = 64, 256


def step(model: kq.Model, problem: Problem) -> Row:
    def in_torch() -> None:
        problem.distortion(problem.start().requires_grad_(), torch.arange(len(x)), 2).sum().backward()
        torch.cuda.synchronize()

    x = problem.x.numpy(force=True)
    units = kq.Units.of(x.shape[1:], model.signature.inputs[0].axes[1:], GRID)
    keys, sigma = np.arange(2 * len(x)).reshape(-1, 2), np.full((len(x), 2, units.count), 0.1)
    times = race(partial(model.distortion(x, LAST_STAGE, units.index, draws=2), keys, sigma), in_torch, rounds=9)
    return Row(f"A solver's step, ResNet-18, {keys.size} rows", *times, "PyTorch", 1.5)


def against_the_cpu(model: kq.Model, data: kq.Dataset, layer: str) -> Iterator[Row]:
    baseline, expected = timed(lambda: kq.measure(kq.load(model, device="cpu"), data, "sid", layers=layer))
    seconds, report = timed(partial(kq.measure, rebuilt(model), data, "sid", layers=layer))
    gap = np.log(report.array("sid", "sigma") / expected.array("sid", "sigma"))
    gap, error = (np.sqrt(np.mean(x**2)) for x in (gap, report.array("sid", "error")))
    note = f"ln sigma differs by {gap:.3f}, with a stated error of {error:.3f}"
    yield Row(f"`sid`, {model.name}, {len(report.ids)} samples", seconds, baseline, f"{THREADS} cores", note=note)


def run() -> Iterator[Row]:
    if not driver.gpus():
        print("Skipped: there is no NVIDIA GPU.", file=sys.stderr)
        return
    tests = Path(__file__).parents[1] / "tests"
    failed = subprocess.call(
        [sys.executable, "-m", "pytest", "-q", "-m", "cuda", tests, "--ignore", tests / "convert"], stdout=sys.stderr
    )
    yield from against_the_cpu(kq.load(kq.demo.MODEL, device="cuda"), kq.demo.data(SCENES), "block2")
    model = kq.load(RESNET18, device="cuda")
    yield from against_the_cpu(model, pets(PICTURES), LAST_STAGE)
    if torch.cuda.is_available():
        data, twin = pets(PICTURES).prepare(model.signature), twins.resnet18(model)
        x = twins.pictures(data)
        twin.net.cuda()
        torch.set_default_device("cuda")
        torch.backends.cudnn.benchmark = True
        yield step(model, Problem(twin.up_to(LAST_STAGE), x[: PICTURES // 2].cuda(), float(x.std()), PICTURES))
        seconds, report = timed(lambda: kq.measure(rebuilt(model), x.numpy(), "sid", layers=LAST_STAGE))
        problem = Problem(twin.up_to(LAST_STAGE), x.cuda(), float(x.std()), PICTURES)
        job = f"`sid`, ResNet-18's last stage, {len(x)} photographs"
        yield from summed(job, seconds, [contests(problem, report, LAST_STAGE)])
    if failed:
        sys.exit("The tests that are marked cuda failed.")
