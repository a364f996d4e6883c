"""Checks gradient rules against central differences."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import scipy.special
from numpy.typing import ArrayLike
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun, OpRunExpand
from onnx.reference.ops import load_op

from kq.autodiff.reverse import NoGradient, Rule, backward
from kq.autodiff.rules import RULES
from kq.errors import Error
from kq.graph.build import Builder, Tensor
from kq.graph.decompose import lowerings
from kq.graph.inference import tensor_type
from kq.graph.load import OPSET, read
from kq.graph.trace import Tracer
from kq.runtime import IR_VERSION, Device, Feeds, Program, Session

DIRECTIONS = 3
# Each step balances rounding against curvature at its precision.
STEP = {"float64": 1e-6, "float32": 3e-3}
TOLERANCE = {"float64": 1e-3, "float32": 1e-2}
ROUND_INSIDE = ("LayerNormalization", "RMSNormalization", "LinearAttention", "CausalConvWithState")

Function = Callable[[Feeds], Sequence[Any]]


def check_rule(
    rule: str | Rule,
    *inputs: ArrayLike | None,
    wrt: Sequence[int] | None = None,
    outputs: int = 1,
    opset: int = OPSET,
    **attributes: Any,
) -> None:
    """Raise AssertionError unless an operator's gradient matches central differences at these inputs.

    `rule` is a Rule, or the name of an operator that kq differentiates. `wrt` are the positions of the inputs to
    check: by default all that hold floats. The others are constants. Choose inputs away from kinks and ties.
    """
    rules = RULES | dict.fromkeys(rule.op_types, rule) if isinstance(rule, Rule) else RULES
    names = ["" if x is None else f"input {position}" for position, x in enumerate(inputs)]
    arrays = {name: _in_precision(x, "float32") for name, x in zip(names, inputs, strict=True) if x is not None}
    varied = [name for name, x in arrays.items() if x.dtype.kind == "f"] if wrt is None else [names[i] for i in wrt]
    described = [onnx.helper.make_value_info(name, tensor_type(x.shape, x.dtype)) for name, x in arrays.items()]
    for name in rule.op_types if isinstance(rule, Rule) else [rule]:
        domain, _, op_type = name.rpartition(".")
        node = onnx.helper.make_node(op_type, names, [f"output {i}" for i in range(outputs)], None, None, domain)
        node.attribute.extend(itertools.starmap(onnx.helper.make_attribute, attributes.items()))
        graph = onnx.helper.make_graph([node], name, described, [onnx.ValueInfoProto(name=y) for y in node.output])
        opsets = list(itertools.starmap(onnx.helper.make_opsetid, ({domain: 1} | {"": opset}).items()))
        check_graph(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), arrays, varied, rules)


def check_graph(
    model: onnx.ModelProto,
    inputs: Feeds,
    wrt: Sequence[str],
    rules: Mapping[str, Rule] = RULES,
    device: Device = Device(),
) -> None:
    """The same for all the float outputs of a model. Each input of `wrt` varies in turn, with the rest constant."""
    if not wrt:
        raise Error("There is no gradient to check. Give at least one input that holds floats.")
    random = np.random.default_rng(0)
    inputs = {name: _in_precision(x, "float32") for name, x in inputs.items()}
    function, precision = _evaluator(model, inputs)
    at = {name: _in_precision(x, precision) for name, x in inputs.items()}
    clean = function(at)
    floats = [i for i, y in enumerate(clean) if np.asarray(y).dtype.kind == "f"]

    def values(name: str, move: ArrayLike) -> np.ndarray:
        ys = function(at | {name: _in_precision(at[name] + move, precision)})
        return np.nan_to_num(np.concatenate([np.ravel(ys[i]) for i in floats]), nan=np.nan, posinf=0, neginf=0)

    centre = values(wrt[0], 0)
    cotangent = random.normal(size=centre.shape) * np.isfinite(np.concatenate([np.ravel(clean[i]) for i in floats]))
    rounding = np.finfo(np.float32).eps * (np.linalg.norm(centre) + 1e-3)
    for name in wrt:
        gradient = _gradient(model, inputs, name, floats, cotangent, rules, device)
        for direction in random.normal(size=(DIRECTIONS, *gradient.shape)):
            step = STEP[precision]
            slopes = (values(name, step * direction) - values(name, -step * direction)) / (2 * step)
            expected, found = slopes @ cotangent, (gradient * direction).sum()
            if not abs(found - expected) <= TOLERANCE[precision] * np.linalg.norm(slopes) + 4 * rounding:
                raise AssertionError(
                    f"The gradient of {model.graph.name} by {name} is wrong. Along a random direction its slope is "
                    f"{found:.6g}, and {precision} differences give {expected:.6g}. If the rule is right, move the "
                    "inputs away from kinks and ties."
                )


def _gradient(
    model: onnx.ModelProto,
    inputs: Feeds,
    name: str,
    outputs: list[int],
    cotangent: np.ndarray,
    rules: Mapping[str, Rule],
    device: Device,
) -> np.ndarray:
    loaded = read(model)
    op = Builder(loaded.opset_imports)
    op.for_cpu = device.gpu is None
    x = op.input("x", inputs[name].shape)
    given = [x if value.name == name else op.constant(inputs[str(value.name)]) for value in loaded.graph.inputs]
    ys: list[Tensor] = Tracer(op, lowerings(rules)).run(loaded.graph, given)
    joined = op.Concat(*(ys[i].reshape(ys[i].size) for i in outputs), axis=0)
    try:
        gradient = backward(joined, op.input("g", joined.shape), [x], rules)
    except NoGradient as error:
        raise AssertionError(f"{model.graph.name} has no gradient by {name}. {error}") from error
    return Session(op.program(gradient), device).run({"x": inputs[name], "g": cotangent.astype(np.float32)})[0]


def _evaluator(model: onnx.ModelProto, inputs: Feeds) -> tuple[Function, str]:
    """ONNX's reference implementation in float64, or onnxruntime in float32 for an operator that it lacks."""
    try:
        reference = ReferenceEvaluator(model, new_ops=_float64_operators())
    except NotImplementedError:
        return Session(Program(model), Device(), optimise=False).run, "float32"
    constants = {x.name: _in_precision(onnx.numpy_helper.to_array(x), "float64") for x in model.graph.initializer}
    return lambda feeds: list(reference.run(None, {**constants, **feeds})), "float64"


def _float64_operators() -> list[type[OpRun]]:
    """Stand-ins for the reference operators that round to float32 on the way."""

    class Erf(OpRun):
        def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
            return (scipy.special.erf(x),)

    def widened(name: str) -> type[OpRun]:
        base = load_op("", name)

        def run(self: OpRun, *inputs: Any, **attributes: Any) -> tuple[np.ndarray]:
            [y] = base._run(self, *inputs, **attributes)
            lossy = name == "Cast" and y.dtype.kind == inputs[0].dtype.kind == "f"
            return (_in_precision(inputs[0] if lossy else y, "float64"),)

        return type(name, (base,), {"_run": run})

    expanded = [type(name, (OpRunExpand,), {}) for name in ROUND_INSIDE]
    return [Erf, *map(widened, ("Cast", "Constant", "ConstantOfShape")), *expanded]


def _in_precision(x: ArrayLike, precision: str) -> np.ndarray:
    array = np.asarray(x)
    return array.astype(precision) if array.dtype.kind == "f" else array
