"""Two Dask workers against one, and what a task costs before it does any work."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import kq
from benchmarks.harness import RESNET18, Row, pets, timed
from kq.cli.cluster import executor

PICTURES, EMPTY_TASKS = 48, 300
LAYERS = ["resnet.encoder.stages.1", "resnet.encoder.stages.2"]


@kq.metric(quantities={"zero": "nothing"})
def empty(batch: kq.Batch) -> dict[str, np.ndarray]:
    return {"zero": np.zeros(len(batch))}


class _OneSampleATask(kq.Model):
    def batch_size(self, x: object) -> int:
        return 1


def run() -> Iterator[Row]:
    resnet, tiny = (kq.load(source, device="cpu", threads=1) for source in (RESNET18, kq.testing.image_model()))
    tiny.__class__ = _OneSampleATask
    solve = partial(kq.measure, resnet, pets(PICTURES), "sid", layers=LAYERS)
    seconds = {}
    for workers in (1, 2):
        with executor(None, workers, threads=workers) as client:
            kq.measure(tiny, kq.testing.image_data(8), empty, executor=client)  # the workers import kq
            seconds[workers], _ = timed(partial(solve, executor=client))
            if workers == 2:
                yield _task_cost("16 x 16 inputs", tiny, kq.testing.image_data, client)
                yield _task_cost("ResNet-18's inputs", resnet, _blank_pictures, client)
    job = f"sid on two one-thread workers, two middle stages of ResNet-18, {PICTURES} pets"
    yield Row(job, seconds[2], seconds[1], "one worker", 1.7, "with sending the model and compiling")


def _blank_pictures(count: int) -> kq.Dataset:
    return kq.Dataset(np.zeros((count, 3, 224, 224), np.float32))


def _task_cost(name: str, model: kq.Model, data, client) -> Row:
    """What more tasks add to a run, less what they add without a cluster. The scheduler is in the caller's process."""

    def cost(count: int, executor: object) -> np.ndarray:
        dataset, start = data(count), time.process_time()
        seconds, _ = timed(partial(kq.measure, model, dataset, empty, executor=executor))
        return np.array([seconds, time.process_time() - start])

    there, here = ((cost(50 + EMPTY_TASKS, where) - cost(50, where)) / EMPTY_TASKS for where in (client, None))
    wall, cpu = there - here
    return Row(f"An empty task through Dask, {name}", wall, note=f"{cpu * 1000:.1f} ms of CPU in caller and scheduler")
