"""Measures whether a formula that is written with comparisons has a jump.

`where(x > 0, x, 0)` has none, and `where(x > 0, 1, 0)` has one. The formula is run on its own along many lines,
each of which moves one variable. Where a comparison changes its answer, the line is magnified again and again: a kink
flattens out, and a jump keeps its height.
"""

import functools
import heapq
from collections.abc import Container, Mapping

import numpy as np
import onnx

from kq.graph.build import Call, Tensor
from kq.graph.inference import tensor_type
from kq.runtime import IR_VERSION, Device, Program, Session

COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign"}
THRESHOLDS = {"ThresholdedRelu", "Shrink"}  # they decide whether their output is 0
ELEMENTWISE = {
    *COMPARISONS,
    *THRESHOLDS,
    *("Identity", "Expand", "Cast", "Where", "And", "Or", "Xor", "Not", "IsNaN", "IsInf"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Reciprocal", "Sum", "Mean", "Max", "Min", "Clip"),
    *("Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Mish"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Softsign"),
}
LONGEST_FORMULA = 48  # operators. What lies further back counts as a variable
SMALLEST, LARGEST = 1e-3, 1e7  # between these sizes a line's points are spaced by ratio
LINES = 512
POINTS, MAGNIFICATIONS = 33, 3
NEGLIGIBLE = 1e-4  # a jump, as a share of the formula's usual value. Rounding makes smaller ones
SHORTEST_LENGTH = 1e-5  # guards against a division by zero compare a length with less


def decides(call: Call) -> bool:
    """Whether an elementwise operator chooses between cases."""
    return call.op_type in COMPARISONS | THRESHOLDS or (call.op_type == "Cast" and call.outputs[0].dtype == bool)


class Formula:
    """The elementwise operators that lead to a tensor. `twins` maps tensors to earlier ones with the same values."""

    def __init__(self, y: Tensor, varying: Container[Tensor], twins: Mapping[Tensor, Tensor]) -> None:
        self._twins, self._varying = twins, varying
        calls: list[Call] = []
        latest_first = [(-y.source.number, y.source)] if y.source else []
        while latest_first and len(calls) < LONGEST_FORMULA:
            calls.append(heapq.heappop(latest_first)[1])
            for x in self._operands(calls[-1]):
                follow = x in varying and x.source and x.source.op_type in ELEMENTWISE
                if follow and x.source and (entry := (-x.source.number, x.source)) not in latest_first:
                    heapq.heappush(latest_first, entry)
        self._calls = calls[::-1]
        made = [call.outputs[0] for call in self._calls]
        self.leaves = list(dict.fromkeys(x for call in self._calls for x in self._operands(call) if x not in made))
        self._names = {x: f"t{number}" for number, x in enumerate([*self.leaves, *made])}

    def jumps(self) -> bool:
        constants = {x: x.value for x in self.leaves if x.is_constant and x not in self._varying}
        tables = _distinct({x: value for x, value in constants.items() if value.size > 1})
        program = Program(onnx.ModelProto(ir_version=IR_VERSION, opset_import=self.leaves[0].op.opset_ids))
        graph = program.proto.graph
        for x in self.leaves:
            if x in constants:
                value = tables[x] if x in tables else constants[x].reshape(())
                graph.initializer.append(onnx.numpy_helper.from_array(value, self._names[x]))
            else:
                graph.input.add(name=self._names[x], type=tensor_type((-1,), x.dtype))
        for call in self._calls:
            op_type = "Identity" if call.op_type == "Expand" else call.op_type
            inputs = [self._names[self._twins.get(x, x)] if x else "" for x in _arguments(call)]
            graph.node.add(op_type=op_type, input=inputs, output=[self._names[call.outputs[0]]])
            graph.node[-1].attribute.extend(call.proto.attribute)
        deciding = list(filter(decides, self._calls))
        for call in dict.fromkeys([*deciding, self._calls[-1]]):
            graph.output.add(name=self._names[call.outputs[0]])
        variables = tuple((x.dtype, _is_length(x)) for x in self.leaves if x not in constants)
        thresholds = tuple(call.op_type in THRESHOLDS for call in deciding)
        return bool(thresholds) and _jumps(program.proto.SerializeToString(), variables, thresholds)

    def _operands(self, call: Call) -> list[Tensor]:
        return [self._twins.get(x, x) for x in _arguments(call) if x]


def _arguments(call: Call) -> list[Tensor | None]:
    return list(call.inputs[:1] if call.op_type == "Expand" else call.inputs)


def _distinct(constants: Mapping[Tensor, np.ndarray]) -> dict[Tensor, np.ndarray]:
    """Constants that differ from channel to channel, as columns with one row for each line."""
    if not constants:
        return {}
    rows = np.stack([x.ravel() for x in np.broadcast_arrays(*constants.values())], axis=1, dtype=float)
    rows = np.unique(rows, axis=0)
    picks = np.linspace(0, len(rows) - 1, LINES).round().astype(int)
    return {x: column[:, None].astype(x.dtype) for x, column in zip(constants, rows[picks].T, strict=True)}


def _is_length(x: Tensor) -> bool:
    """Whether it is a norm or the like, which is positive wherever it matters."""
    if any(map(x.made_by, ("ReduceL1", "ReduceL2", "ReduceSumSquare"))):
        return True
    total = x.made_by("ReduceSum") or x.made_by("ReduceMean") or x.made_by("ReduceMax")
    if total is None or (term := total.reads[0].source) is None:
        return False
    first, last = term.reads[0], term.reads[-1]
    is_even_power = term.op_type == "Pow" and last.is_constant and not (last.value % 2).any()
    return term.op_type in ("Abs", "Exp") or (term.op_type == "Mul" and first is last) or is_even_power


@functools.lru_cache(maxsize=1024)  # a network uses the same activation again and again
def _jumps(formula: bytes, variables: tuple[tuple[np.dtype, bool], ...], thresholds: tuple[bool, ...]) -> bool:
    """The formula's outputs are its decisions, and its value last. Arrays are (lines, points)."""
    session = Session(Program(onnx.ModelProto.FromString(formula)), Device(), optimise=False)
    random = np.random.default_rng(0)
    moved = random.integers(len(variables), size=(LINES, 1))
    held = random.normal(size=(len(variables), LINES, 1)) * 10 ** random.uniform(-2, 1, (LINES, 1))

    def along(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and whether any decision changes from each point to the next."""
        feeds, swept = {}, SMALLEST * np.sinh(t)
        for number, (dtype, is_length) in enumerate(variables):
            x = np.where(moved == number, swept, held[number]) if dtype.kind == "f" else held[number] + 0 * t > 0
            feeds[session.inputs[number]] = (np.abs(x) + SHORTEST_LENGTH if is_length else x).astype(dtype)
        outputs = session.run(feeds)
        decisions = [x == 0 if is_threshold else x for x, is_threshold in zip(outputs, thresholds, strict=False)]
        return outputs[-1].astype(float), np.any([x[:, 1:] != x[:, :-1] for x in decisions], axis=0)

    places, middle = np.arange(POINTS), POINTS // 2
    spacing = np.arcsinh(LARGEST / SMALLEST) / middle
    start = spacing * (random.uniform(-0.5, 0.5, (LINES, 1)) - middle)
    y, changes = along(t := start + spacing * places)
    ordinary = np.abs(y[(np.abs(np.abs(t) - np.arcsinh(1 / SMALLEST)) < 1) & np.isfinite(y) & (y != 0)])
    for finer in [POINTS - 1] * MAGNIFICATIONS + [1]:  # the last look only moves the change to the middle
        start = start + spacing * (changes * random.random(changes.shape)).argmax(axis=1, keepdims=True)
        spacing /= finer
        y, changes = along(start + spacing * (places - middle * (finer == 1)))
    with np.errstate(invalid="ignore"):
        height = np.abs(y[:, middle + 1] - y[:, middle])
        usual = np.maximum(np.abs(y[:, middle]) / 10, np.median(ordinary) if ordinary.size else 0)
        is_sudden = np.isinf(height) | (height > np.maximum(np.ptp(y, axis=1) / 2, NEGLIGIBLE * usual))
    return bool((changes[:, middle] & is_sudden).any())
