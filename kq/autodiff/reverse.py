"""Reverse-mode differentiation: walks a builder's tape backwards, and appends the gradient to it.

kq does this itself, as no maintained library differentiates ONNX with free batch sizes and quantisation.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kq.errors import Error, listing
from kq.graph.build import Call, Tensor

# The true gradient of these is zero wherever it exists.
STEPS = {"Ceil", "Floor", "Round", "Sign", "Hardmax"}
# Their integer outputs stand for real numbers, so a straight-through gradient passes them.
QUANTISERS = {"QuantizeLinear", "com.microsoft.QuantizeLinear", "DynamicQuantizeLinear"}
# Their integer outputs are positions and sizes, whatever their input stands for.
COUNTERS = {"ArgMax", "ArgMin", "NonZero", "Shape", "Size"}

Cotangents = Tensor | Sequence[Tensor | Callable[[], Tensor] | None]


class NoGradient(Error):
    """The graph cannot be differentiated."""


@dataclass(frozen=True)
class Rule:
    """The gradient of some operators: `function(op, g, y, *inputs, **attributes)`.

    `g` is the cotangent of the output `y`; with `all_outputs` both are lists, and `g` holds None for an unused output.
    The function returns the first input's cotangent, or a tuple with one for each leading input. Each may be a function
    that builds it on demand, or None where there is none, and may still have the shape of the broadcast output.
    It raises NotImplementedError for a case that it does not cover.

    A rule for "Inner+Outer" is a shortcut through two operators in a row. It takes Outer's arguments, and returns the
    cotangent of Inner's first input, or None to leave the pair to their own rules.
    """

    op_types: tuple[str, ...]
    function: Callable[..., Any]
    all_outputs: bool = False


def rule(*op_types: str, all_outputs: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function the gradient rule of some operators. Outside the standard domain, write "domain.Name"."""
    return lambda function: Rule(op_types, function, all_outputs)


def backward(y: Tensor, cotangent: Tensor, wrt: Sequence[Tensor], rules: Mapping[str, Rule]) -> list[Tensor]:
    """The vector-Jacobian product of `y` with respect to each tensor of `wrt`."""
    calls, active = path(wrt, y)
    cotangents = {y: cotangent}
    missing = set()
    y.op.exact.update(calls)  # coarser rounding would move some features across a kink
    for call in reversed(calls):
        if call.op_type in STEPS or not any(output in cotangents for output in call.outputs):
            continue
        inputs = [x for x in call.reads if x in active]
        try:
            given = [cotangents.get(output) for output in call.outputs]
            results = _shortcut(rules, call, given[0], inputs, wrt) or _apply(rules, call, given, active)
        except NotImplementedError as case:
            missing.add(f"{call.op_type} with {case}" if str(case) else call.op_type)
            results = [(x, x.astype("float32")) for x in inputs]  # stand-ins: the walk goes on to name every operator
        for x, g in results:
            cotangents[x] = cotangents[x] + g if x in cotangents else g
    if missing:
        raise NoGradient(
            f"There is no gradient rule for {listing(sorted(missing), most=99)}. "
            "Choose a layer before them, or add the rules with a plugin."
        )
    if not any(x in cotangents for x in wrt):
        raise NoGradient(
            "No gradient reaches that tensor: the layer does not depend on it, or only through rounding or comparison."
        )
    return [cotangents.get(x) or y.op.zeros(x.shape) for x in wrt]


def path(wrt: Iterable[Tensor], y: Tensor) -> tuple[list[Call], set[Tensor]]:
    """The calls between `wrt` and `y`, and the tensors that vary with `wrt`."""
    active, calls = set(wrt), []
    for call in y.op.tape:
        if varying := [x for x in call.reads if x in active]:
            quantised = call.op_type in QUANTISERS or any(x.dtype.kind != "f" for x in varying)
            kinds = "fiuV" if quantised and call.op_type not in COUNTERS else "f"  # V: int4, float8 and the like
            # The later outputs of a quantiser are its scale and zero point, which the gradient treats as fixed.
            outputs = call.outputs[:1] if quantised and call.op_type != "Split" else call.outputs
            active.update(x for x in outputs if x.dtype.kind in kinds)
            calls.append(call)
    reaching, between = {y}, []
    for call in reversed(calls):
        if any(output in reaching and output in active for output in call.outputs):
            reaching.update(call.reads)
            between.append(call)
    return between[::-1], active


def _shortcut(
    rules: Mapping[str, Rule], call: Call, g: Tensor | None, inputs: list[Tensor], wrt: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    pairs = [(x, x.source) for x in inputs if x.source and f"{x.source.op_type}+{call.op_type}" in rules]
    if len(pairs) != 1:
        return []
    [(x, inner)] = pairs
    trio = [rules[name].function for name in (f"{inner.op_type}+{call.op_type}", inner.op_type, call.op_type)]
    replaced = len({function.__module__.partition(".")[0] for function in trio}) > 1  # by a plugin
    if replaced or x in wrt or not x.is_static:
        return []
    cotangent = trio[0](x.op, g, call.outputs[0], *call.inputs, **call.attributes)
    return [] if cotangent is None else [(inner.reads[0], cotangent)]


def _apply(
    rules: Mapping[str, Rule], call: Call, g: list[Tensor | None], active: set[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    if call.op_type not in rules:
        raise NotImplementedError
    if not all(x.is_static for x in (*call.reads, *call.outputs)):
        raise NotImplementedError("a shape that depends on the data")
    chosen, y = rules[call.op_type], call.outputs
    if not chosen.all_outputs and any(g[1:]):
        raise NotImplementedError("more than its first output in use")
    result = chosen.function(
        y[0].op, *((g, y) if chosen.all_outputs else (g[0], y[0])), *call.inputs, **call.attributes
    )
    results = list(result) if isinstance(result, tuple | list) else [result]
    pairs = []
    for position, x in enumerate(call.inputs):
        if x is not None and x in active:
            if position >= len(results) or results[position] is None:
                raise NotImplementedError(f"input {position} varying")
            cotangent = results[position]() if callable(results[position]) else results[position]
            pairs.append((x, unbroadcast(cotangent, x.shape)))
    return pairs


def unbroadcast(g: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Bring a cotangent to its tensor's shape: sum over broadcast axes, and repeat along those that it lacks."""
    extra = g.ndim - len(shape)
    if extra < 0:
        return unbroadcast(g.reshape(*(1,) * -extra, *g.shape), shape)
    summed = [axis for axis, size in enumerate(g.shape) if size != 1 and (axis < extra or shape[axis - extra] == 1)]
    g = g.sum(summed, keepdims=True)
    return g.reshape(*g.shape[extra:]).expand(*shape)
