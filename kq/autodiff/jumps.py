"""Finds the steps in a graph. A gradient is blind to them, so beside a smooth path it tells only part of the story."""

from collections.abc import Container, Hashable, Sequence

from kq.autodiff.continuity import ELEMENTWISE, Formula, decides
from kq.autodiff.reverse import QUANTISERS, path
from kq.graph.build import Call, Tensor
from kq.graph.inference import SHAPE_ARGUMENT_SIZE

STAIRCASES = {"Ceil", "Floor", "Round", "Mod", "Hardmax"}
SIZES = {"Shape", "Size"}
RANKINGS = {"ArgMax", "ArgMin", "TopK"}


class PartialGradient(UserWarning):
    """The gradient is exact where it is taken, but the model also changes in steps, which it does not show."""


def first_step(wrt: Sequence[Tensor], y: Tensor) -> str | None:
    """The operator by which `y` jumps as `wrt` changes, or None where it is continuous.

    A quantiser does not count, as its gradient is straight-through.
    """
    _, active = path(wrt, y)
    calls = _behind(y)
    readers: dict[Tensor, list[Call]] = {y: []}
    for call in calls:
        for x in call.reads:
            readers.setdefault(x, []).append(call)
    varying, twins = set(wrt), None
    unmended: dict[Tensor, str] = {}  # these jump, but elementwise operators may yet make something continuous of them
    for call in calls:
        if varying.isdisjoint(call.reads):
            continue
        varying.update(call.outputs)
        cause = next((unmended[x] for x in call.reads if x in unmended), None)
        is_steered = any(x in active for x in call.reads)
        if is_steered and _always_jumps(call, active, readers):
            return call.op_type
        if call.op_type not in ELEMENTWISE:
            if cause:
                return cause
        elif cause or (is_steered and decides(call)):
            twins = twins or _twins(calls, wrt)
            formula = Formula(call.outputs[0], varying, twins)
            if any(x in unmended for x in formula.leaves) or formula.jumps():
                unmended[call.outputs[0]] = cause or call.op_type
    return unmended.get(y)


def _always_jumps(call: Call, active: Container[Tensor], readers: dict[Tensor, list[Call]]) -> bool:
    if call.op_type == "Equal":  # of two features, as where one is the maximum of the other
        return all(x in active for x in call.reads) and call.reads[0] is not call.reads[1]
    if call.op_type == "GridSample":
        return call.attributes.get("mode") == "nearest" and call.reads[1] in active
    if call.op_type == "Div":  # x / |x| and |x| / x are the sign
        return any((size := x.made_by("Abs")) and size.reads[0] is y for x, y in (call.reads, call.reads[::-1]))
    if call.op_type in STAIRCASES:
        return True
    whole = [x for x in call.outputs if x in readers and x.dtype.kind in "iu" and x not in active]
    if call.op_type in RANKINGS:
        return not all(_picks_the_ranked(reader, call) for x in whole for reader in readers[x])
    return bool(whole) and call.op_type not in QUANTISERS


def _picks_the_ranked(reader: Call, ranking: Call) -> bool:
    """The values at the places of the largest are just the largest values, which are continuous."""
    ranked = ranking.reads[0]
    axis = ranking.attributes.get("axis", -1 if ranking.op_type == "TopK" else 0)
    is_along = (reader.attributes.get("axis", 0) - axis) % ranked.ndim == 0
    return reader.op_type == "GatherElements" and reader.reads[0] is ranked and is_along


def _behind(y: Tensor) -> list[Call]:
    """The calls whose values `y` depends on, in order."""
    needed, calls = {y}, []
    for call in reversed(y.op.tape):
        if call.op_type not in SIZES and not needed.isdisjoint(call.outputs):
            needed.update(call.reads)
            calls.append(call)
    return calls[::-1]


def _twins(calls: Sequence[Call], wrt: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """For each tensor, the first that is computed in the same way. Exporters write `x[:, :2]` anew for each use."""
    twins: dict[Tensor, Tensor] = {}
    firsts: dict[Hashable, Call] = {}

    def identity(x: Tensor | None) -> Hashable:
        if x and x.known is not None and x.size <= SHAPE_ARGUMENT_SIZE and x not in wrt:
            return x.dtype, x.shape, x.known.tobytes()
        return x and twins.get(x, x)

    for call in calls:
        attributes = tuple(attribute.SerializeToString() for attribute in call.proto.attribute)
        first = firsts.setdefault((call.op_type, attributes, len(call.outputs), *map(identity, call.inputs)), call)
        twins.update(zip(call.outputs, first.outputs, strict=True))
    return twins
