"""The device's code paths, the bound on cores, stopping, and the time left. None needs a GPU."""

import logging
import re
import threading
import time

import numpy as np
import onnxruntime as ort
import pytest
import threadpoolctl
from nets import linear

import kq
from kq.model import rebuilt
from kq.runtime import Device, OutOfMemory, session

SHORTAGE = "bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 939524096"


@pytest.fixture(scope="module")
def model():
    return kq.load(kq.testing.image_model(), device="cpu", threads=2)


def entropies(model):
    return kq.measure(model, kq.testing.image_data(8), {"sid": {"grid": 2}}, layers="first").array("sid", "entropy")


def test_steps_share_a_graph_and_results_outlive_the_next_run():
    model, x = kq.load(linear(np.diag([1, 2]))), np.ones((1, 2))
    steps = [model.distortion(factor * x, "y", np.arange(2), weights=np.float32([factor])) for factor in (1, 3)]
    results = [step(np.ones((1, 1, 2)), np.full((1, 1, 2), sigma))[0] for sigma in (1, 2) for step in steps]
    np.testing.assert_allclose(np.ravel(results), [5, 45, 20, 180])


def test_the_self_test_notices_inputs_that_do_not_arrive(monkeypatch):
    upload = ort.OrtValue.ortvalue_from_numpy
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", lambda array, *place: upload(0 * array, *place))
    assert "wrong numbers" in session.self_test(Device())


def test_cuda_is_asked_for_by_index_without_tf32(monkeypatch):
    asked, make = [], ort.InferenceSession

    def on_the_cpu(graph, options, providers, **keywords):
        asked.extend(providers)
        return make(graph, options, providers=[session.CPU])

    monkeypatch.setattr(ort, "InferenceSession", on_the_cpu)
    assert session.self_test(Device(gpu=3)) == "CUDA's libraries did not load"
    [(_, options)] = asked
    assert (options["device_id"], options["use_tf32"]) == (3, 0)


def test_batches_follow_a_gpus_memory():
    model, x = kq.load(kq.demo.MODEL, device="cpu"), np.zeros((1, 1, 64, 64))
    sizes = [rebuilt(model, device=Device(memory=2**power)).batch_size(x) for power in (10, 28, 29, 40)]
    assert sizes == [1, sizes[1], 2 * sizes[1], 256]


def predictions(model):
    return kq.measure(model, kq.testing.image_data(32), "success_rate").array("success_rate", "predicted")


@pytest.mark.parametrize("measure", [predictions, entropies])
def test_rows_are_halved_until_they_fit(model, monkeypatch, measure):
    expected, tried, run = measure(model), [], ort.InferenceSession.run

    def limited(self, *arguments):
        inputs = self.get_inputs()
        if inputs and inputs[0].name.startswith(("kq:", "image")):
            tried.append(rows := inputs[0].shape[0])
            if rows > most:
                raise RuntimeError(SHORTAGE)
        return run(self, *arguments)

    monkeypatch.setattr(ort.InferenceSession, "run", limited)
    most = 4
    np.testing.assert_allclose(measure(kq.load(model, device="cpu", threads=2)), expected, atol=1e-4)
    assert list(dict.fromkeys(tried)) == [32, 16, 8, 4]
    most = 0
    with pytest.raises(OutOfMemory, match="ran out of memory"):
        measure(kq.load(model, device="cpu", threads=2))


@pytest.mark.parametrize("samples", [1, 3 * 256], ids=["one task", "three tasks"])
def test_threads_bound_the_work_at_once_and_are_all_used(model, samples):
    working, counts, blas = set(), [], []

    def work(_):
        working.add(threading.get_ident())
        counts.append(len(working))
        time.sleep(0.01)
        working.discard(threading.get_ident())

    @kq.metric(quantities={"x": "nothing"})
    def mixed(model, batch):
        blas.extend(x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas")
        time.sleep(0.05)  # until all have started
        for _ in range(5 * (batch.indices[0] > 0)):
            work(None)
        model.device.map(work, range(6))
        return {"x": np.zeros(len(batch))}

    with threadpoolctl.threadpool_limits(4):
        kq.measure(kq.load(model, device="cpu", threads=3), kq.testing.image_data(samples), mixed)
    assert max(counts) == 3 and set(blas) <= {3 if samples == 1 else 1}


def test_map_keeps_the_order_and_raises_a_helpers_error():
    device = Device(None, 3)
    assert device.map(lambda i: sum(device.map(abs, range(i))), range(5)) == [0, 0, 1, 3, 6]
    with pytest.raises(ZeroDivisionError):
        device.map(lambda i: time.sleep(0.01) or 1 / (i - 1), range(5))


def test_a_thread_that_waits_for_its_helper_leaves_it_the_core():
    device, both, caller, seen = Device(None, 2), threading.Barrier(2), threading.get_ident(), set()

    def inner(_):
        seen.add(threading.get_ident())
        time.sleep(0.01 * (len(seen) < 2))

    def outer(_):
        both.wait(10)
        if threading.get_ident() != caller:
            device.map(inner, range(300))

    device.map(outer, range(2))
    assert len(seen) == 2


def test_running_tasks_stop_after_an_interrupt(model):
    started, ended, rounds = threading.Event(), threading.Event(), []

    @kq.metric(quantities={"x": "nothing"})
    def endless(model, batch, layer):
        if layer == "second":
            started.wait()
            raise KeyboardInterrupt
        try:
            for _ in range(2000):
                rounds.append(model.predict(batch.inputs))
                started.set()
                time.sleep(0.005)
        finally:
            ended.set()

    with pytest.raises(KeyboardInterrupt):
        kq.measure(model, kq.testing.image_data(1), endless, layers=["first", "second"])
    before = len(rounds)
    assert ended.wait() and len(rounds) <= before + 1


def test_a_long_run_states_its_time_before_any_batch_has_finished(model, caplog):
    @kq.metric(quantities={"x": "nothing"})
    def slow(batch, context):
        context.expect(600)
        for _ in range(200):
            time.sleep(0 if "to go" in caplog.text else 0.05)
        return {"x": np.zeros(len(batch))}

    caplog.set_level(logging.INFO, "kq")
    kq.measure(model, kq.testing.image_data(1), slow)
    assert re.search(r"about 0:09:\d\d to go", caplog.text)
