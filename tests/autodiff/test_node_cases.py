"""Every rule and decomposition, on the test cases that ONNX publishes for its operators."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from kq.autodiff.check import check_graph
from kq.autodiff.reverse import STEPS, NoGradient
from kq.autodiff.rules import RULES, quantised
from kq.errors import Error
from kq.graph.build import Builder
from kq.graph.decompose import lowerings
from kq.graph.load import read
from kq.graph.trace import Tracer
from kq.runtime import run_once

MANUAL = Path(__file__).parents[2] / "docs" / "limits.md"
# Differences cannot confirm these: rounding has no slope, and the straight-through rules have tests of their own.
ROUNDING = {*STEPS, *(name for name, rule in RULES.items() if rule.function.__module__ == quantised.__name__)}
TRAINING_OUTPUTS = {"LayerNormalization", "BatchNormalization"}  # their later outputs are statistics for training
# Infinities, the edge of a domain, or a variance of zero.
NO_DIFFERENCES = re.compile(r"special_values|acosh_example|zero_variance")


def is_float(x):
    return x.dtype in (np.float32, np.float64) and x.size > 0


def varying(node, feeds):
    """The float inputs that the standard does not call non-differentiable."""
    if node.op_type == "Upsample":  # older than these categories
        return node.input[:1]
    formal = onnx.defs.get_schema(node.op_type).inputs
    fixed = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
    return [
        name
        for position, name in enumerate(node.input)
        if name and is_float(feeds[name]) and formal[min(position, len(formal) - 1)].differentiation_category != fixed
    ]


def runs_as_published(model, feeds, expected):
    try:
        loaded = read(model)
        op = Builder(loaded.opset_imports)
        feeds = {name: x.astype(np.float32) if x.dtype == np.float64 else x for name, x in feeds.items()}
        given = [op.input(name, x.shape) if is_float(x) and x.ndim > 1 else op.constant(x) for name, x in feeds.items()]
        [y] = run_once(op.program(Tracer(op, lowerings(RULES)).run(loaded.graph, given)[:1]), feeds)
    except Error:
        return False
    return y.shape == expected.shape and np.allclose(y, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def outcome(case):
    """None for a case that has no gradient to check."""
    [node, *more], (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    plain = all(isinstance(x, np.ndarray | np.generic) for x in [*inputs, *outputs])
    if more or node.domain or "_expanded" in case.name or node.op_type in ROUNDING or not plain:
        return None
    feeds = {value.name: np.asarray(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
    if not any(map(is_float, outputs)) or not (wrt := varying(node, feeds)):
        return None
    if node.op_type in TRAINING_OUTPUTS:
        del case.model.graph.output[1:]
    if not runs_as_published(case.model, feeds, outputs[0]):
        return "does not run"
    if NO_DIFFERENCES.search(case.name):
        return "no differences"
    random = np.random.default_rng(0)
    for (
        name
    ) in wrt:  # many cases sit on a kink or a tie, so draw each value a little towards a point inside every domain
        x = feeds[name]
        feeds[name] = np.where(np.isfinite(x), x + random.uniform(1e-3, 1e-2, x.shape) * (0.3 - x), x)
    try:
        check_graph(case.model, feeds, wrt)
    except Exception as error:
        return "no rule" if isinstance(error.__cause__, NoGradient) else f"{type(error).__name__}: {error}"
    return "match"


@pytest.fixture(scope="module")
def outcomes():
    with warnings.catch_warnings(action="ignore"):
        cases = [(case, outcome(case)) for case in load_model_tests(kind="node")]
    return {case.name: (case.model.graph.node[0].op_type, result) for case, result in cases if result}


def operators(outcomes, result):
    return {op_type for op_type, each in outcomes.values() if each == result}


def test_no_gradient_is_wrong(outcomes):
    expected = {"match", "no rule", "does not run", "no differences"}
    assert not {name: result for name, (_, result) in outcomes.items() if result not in expected}


def test_every_rule_meets_a_case(outcomes):
    checked_by_hand = {"Cast", "Trilu", "Relu+MaxPool", "Sigmoid+Mul"}  # in test_rules.py, as no case is all floats
    assert RULES.keys() - ROUNDING - operators(outcomes, "match") == checked_by_hand


def test_the_manual_gives_the_true_counts(outcomes):
    text = MANUAL.read_text()
    if f"onnx {'.'.join(onnx.__version__.split('.')[:2])} " not in text:
        pytest.skip("the manual counts the cases of another release of onnx")
    rows = {label: (int(count), notes) for count, label, notes in re.findall(r"\| (\d+) \| (.+?) \|(.*)\|", text)}
    assert {label: count for label, (count, _) in rows.items()} == Counter(result for _, result in outcomes.values())
    assert set(re.findall(r"`(\w+)`", rows["no rule"][1])) == operators(outcomes, "no rule")
    assert f"{len(operators(outcomes, 'match'))} operators" in rows["match"][1]
