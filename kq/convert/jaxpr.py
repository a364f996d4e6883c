"""From a JAX function to ONNX through jax2onnx, around its faults.

jax2onnx swaps Flax's layers for its own while it traces, which loses their names and rejects some of their arguments.
So the function is traced here first, and jax2onnx sees only JAX's primitives.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx_ir as ir
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY, import_all_plugins

from kq.convert.activations import fuse
from kq.convert.marks import DOMAIN, MARK
from kq.graph.load import OPSET

_marker = Primitive("kq_mark")
_marker.def_impl(lambda x, index: x)
_marker.def_abstract_eval(lambda x, index: x)
batching.defvectorized(_marker)
ad.deflinear2(_marker, lambda cotangent, x, index: [cotangent])


def mark(array: Any, index: int) -> Any:
    return _marker.bind(array, index=index)


def to_onnx(function: Callable[..., Any], inputs: Sequence[tuple[Any, dict[int, str]]]) -> ir.Model:
    """Each input is an array and the names of its free axes."""
    sizes = dict(zip(("batch", "tokens"), jax.export.symbolic_shape("batch, tokens"), strict=True))
    specs = [
        jax.ShapeDtypeStruct(
            [sizes[free[axis]] if axis in free else size for axis, size in enumerate(array.shape)],
            jax.dtypes.canonicalize_dtype(array.dtype),
        )
        for array, free in inputs
    ]
    traced = jax.make_jaxpr(function)(*specs)
    # Recurrent cells pass random keys around that they never use, and ONNX has no type for those.
    jaxpr, used, _ = partial_eval.dce_jaxpr_consts(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    constants = list(compress(traced.consts, used))
    with _own_lowerings():
        model = ir.from_proto(jax2onnx.to_onnx(partial(jax.core.eval_jaxpr, jaxpr, constants), specs, opset=OPSET))
    fuse(model)
    return model


@dataclass
class _Plugin:
    lower: Callable[[Any, Any], None]


@contextmanager
def _own_lowerings() -> Iterator[None]:
    import_all_plugins()
    pools = {name: PLUGIN_REGISTRY[name] for name in ("reduce_window_max", "reduce_window_sum")}
    PLUGIN_REGISTRY[_marker.name] = _Plugin(_lower_marker)
    PLUGIN_REGISTRY.update(dict.fromkeys(pools, _Plugin(_lower_pool)))
    try:
        yield
    finally:
        PLUGIN_REGISTRY.update(pools)


def _bind(context: Any, equation: Any, value: ir.Value) -> None:
    declared = context.get_value_for_var(equation.outvars[0])
    value.type, value.shape = declared.type, declared.shape
    context.bind_value_for_var(equation.outvars[0], value)


def _lower_marker(context: Any, equation: Any) -> None:
    x = context.get_value_for_var(equation.invars[0])
    emit = getattr(context.builder, MARK)
    name = context.fresh_name("mark")
    _bind(context, equation, emit(x, index=equation.params["index"], _domain=DOMAIN, _version=1, _outputs=[name]))


def _lower_pool(context: Any, equation: Any) -> None:
    """jax2onnx pools over every axis, batch and channels too, which no runtime supports."""
    keys = ("window_dimensions", "window_strides", "window_dilation", "padding")
    window, strides, dilations, padding = (equation.params[key] for key in keys)
    untouched = [axis for axis, size in enumerate(window) if (size, strides[axis], *padding[axis]) == (1, 1, 0, 0)]
    if len(untouched) < 2 or set(equation.params["base_dilation"]) != {1}:
        raise NotImplementedError("reduce_window is supported as pooling, which leaves batch and channels alone")
    pooled = [axis for axis in range(len(window)) if axis not in (untouched[0], untouched[-1])]
    order = [untouched[0], untouched[-1], *pooled]
    attributes = {
        "kernel_shape": [window[axis] for axis in pooled],
        "strides": [strides[axis] for axis in pooled],
        "dilations": [dilations[axis] for axis in pooled],
        "pads": [padding[axis][side] for side in (0, 1) for axis in pooled],
    }

    def emit(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        value = getattr(context.builder, op_type)(*inputs, _outputs=[context.fresh_name("pool")], **attributes)
        value.type = inputs[0].type
        return value

    x = emit("Transpose", context.get_value_for_var(equation.invars[0]), perm=order)
    if equation.primitive.name == "reduce_window_max":
        x = emit("MaxPool", x, **attributes)
    else:
        count = context.bind_const_for_var(object(), np.array(math.prod(window), equation.invars[0].aval.dtype))
        x = emit("Mul", emit("AveragePool", x, count_include_pad=1, **attributes), count)
    _bind(context, equation, emit("Transpose", x, perm=np.argsort(order).tolist()))
