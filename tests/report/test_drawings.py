"""Pictures that a metric gives as a function."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from nets import linear

import kq


def measured(draw):
    @kq.metric(quantities={"one": "always one"})
    def sketching(data):
        return {"one": np.ones(len(data)), "sketch": draw}

    return kq.measure(linear(np.eye(2)), np.eye(2, dtype=np.float32), sketching)


def test_a_picture_is_drawn_once_and_only_when_it_is_read(tmp_path):
    calls = []
    report = measured(lambda: calls.append(1) or Figure((1, 1)))
    assert not calls
    report.save(tmp_path / "run")
    [png] = kq.Report.open(tmp_path / "run").pictures.values()
    assert png.startswith(b"\x89PNG") and pickle.loads(pickle.dumps(report)).pictures == report.pictures
    assert calls == [1]


def test_a_picture_that_fails_does_not_cost_the_report(tmp_path):
    report = measured(lambda: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        report.save(tmp_path / "run")
    opened = kq.Report.open(tmp_path / "run")
    assert opened.value("sketching", "one") == 1 and not opened.pictures
