import gc
import weakref

import numpy as np
import onnx
import pytest
from nets import linear
from onnx_text import normal
from studies.subjects import installed, level, scenes, stack

import kq
from kq.metrics.learning import learning, summarised
from kq.studies.naming import natural


def scaled(factor, **arguments):
    model = stack(**arguments)
    for weight in model.graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(factor * onnx.numpy_helper.to_array(weight), weight.name))
    return model


def saved(folder, models):
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    return folder


def test_weights_scaled_by_1_2_and_3_travel_0_1_and_2_and_lose_no_point(tmp_path):
    saved(tmp_path, {"epoch10": scaled(3), "epoch1": scaled(1), "epoch2": scaled(2)})
    report = kq.timeline(tmp_path, scenes(), layers=["a", "b"], out=tmp_path / "run")
    assert list(report.models) == ["epoch1", "epoch2", "epoch10"]
    assert report.array("learning", "distance") == pytest.approx([0, 1, 2])
    assert report.value("knowledge_points", "foreground", "b", "epoch1") > 0
    assert [report.value("learning", name, "b") for name in learning.quantities] == [0, 0, 1]
    assert report.metrics["learning"].options == {"weights": "all floating-point initializers"}
    assert report.figure("knowledge_points", "foreground").axes[1].images[0].get_array().shape == (2, 3)


def test_a_folders_number_may_follow_a_dot(tmp_path):
    for name in ("step.10", "step.9"):
        (tmp_path / name).mkdir()
    assert natural(tmp_path / "step.9") < natural(tmp_path / "step.10")


def test_the_equations_on_a_history_worked_by_hand():
    by_sample = [
        [[1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0]],  # most at checkpoints 1 and 2; keeps two of three
        [[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 1, 1]],  # most at checkpoint 2; keeps its one
        [[0, 0, 0, 1]] * 3,  # background alone
        [[np.nan] * 4] * 3,
    ]
    results = summarised(np.array([0, 1, 5]), np.swapaxes(by_sample, 0, 1), np.tile([1, 1, 1, 0], (4, 1)))
    np.testing.assert_array_equal(results["distance_mean"].values, [1, 5, 0, np.nan])
    assert results["distance_variance"].mean().value == pytest.approx(14 / 3)
    np.testing.assert_allclose(results["stability"].values, [2 / 3, 1, np.nan, np.nan])


def test_pictures_that_peak_together_leave_the_doubt_of_the_gap_between_checkpoints():
    points = np.tile([[[0]], [[1]], [[0]]], (1, 8, 1))
    mean = summarised(np.array([0, 1, 2]), points, np.ones((8, 1)))["distance_mean"].mean(may_be_counts=False)
    assert 0.5 < mean.low < 0.9 and 1.1 < mean.high < 1.5


def test_the_distance_is_the_path_of_the_trainable_weights():
    models = [stack(second=gain) for gain in (1, 4, 1)]
    for at, model in enumerate(models):
        model.graph.initializer[0].CopyFrom(scaled(at + 1).graph.initializer[0])
        model.metadata_props.add(key="kq.trainable", value='["v"]')
    report = kq.timeline(models, scenes(2), learning, layers="b")
    assert report.array("learning", "distance") == pytest.approx([0, 3, 6])
    assert report.metrics["learning"].options == {"weights": "trainable"}


def test_learning_is_no_surer_than_its_knowledge_points():
    metrics = {"knowledge_points": {"passes": 4}, learning: {}}
    table = kq.timeline({"a": stack(), "b": stack(2)}, scenes(2), metrics, layers="b").table
    row = table[table["metric"] == "learning"].iloc[0]
    assert row["status"] == "not_converged" and "it rests on knowledge points" in row["reason"]


def test_a_layer_that_each_file_names_anew_has_one_curve():
    def net(name):
        model = linear(normal(3, 3))
        model.graph.node[0].output[0] = model.graph.output[0].name = name
        return model

    assert kq.timeline([net("y1"), net("y2")], normal(3, 3), level).table["layer"].tolist() == ["y1", "y1"]


def test_a_new_checkpoint_computes_only_itself_and_few_models_are_alive(tmp_path):
    computed, alive, most = [], weakref.WeakSet(), []

    @kq.metric(quantities={"one": "1"})
    def watched(model, batch):
        computed.append(model.name)
        alive.add(model.compiler.network)
        gc.collect()
        most.append(len(alive))
        return {"one": np.ones(len(batch))}

    saved(tmp_path, {f"step{n}": linear([[n + 1]]) for n in range(6)})
    with installed(watched):
        kq.timeline(tmp_path, normal(2, 1), "watched", out=tmp_path / "run")
        saved(tmp_path, {"step6": linear([[7]])})
        report = kq.timeline(tmp_path, normal(2, 1), "watched", out=tmp_path / "run")
    assert computed == list(report.models) == [f"step{n}" for n in range(7)]
    assert max(most) <= 3  # the first, the previous and the current


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"e1": stack(), "e2": stack(), "e3": stack(side=16)}, r"'e3' do not line up .* 'u' has the shape \(1, 16, 16"),
        ({"e1": stack(), "e2": linear([[1]])}, "'e2' do not line up with those of 'e1': it lacks 'u' and 'v'"),
        ({"e1": stack(), "e2": stack(), "best": stack()}, "where 'best.onnx' .* belongs"),
        ({"e1": stack()}, "fewer than two"),
    ],
)
def test_checkpoints_are_refused_by_name_before_any_long_work(tmp_path, monkeypatch, models, message):
    monkeypatch.setattr("kq.engine.stages.measure", pytest.fail)
    with pytest.raises(kq.Error, match=message):
        kq.timeline(saved(tmp_path, models), scenes(), learning, layers="a")


def test_learning_needs_a_timeline():
    with pytest.raises(kq.Error, match="follows a training run"):
        kq.measure(stack(), scenes(), learning)
