"""Finds out how a model of sequences is told which positions are padding."""

import numpy as np

from kq.graph import axes
from kq.graph.network import Network, trial_feeds, trial_session
from kq.signature import PADDING_MASK, Padding


def find_padding(network: Network, output: str) -> Padding | None:
    """By a mask, whichever way round, or by the model's own test of its token ids for 0."""
    main, *others = network.inputs
    if "token" not in main.axes:
        return None
    for mask in (x for x in others if axes.is_mask(x.name) and len(x.shape) == 2):
        if mask.name == PADDING_MASK:
            return Padding(mask.name, 0)
        if len(hiding := _hiding_values(network, output, mask.name)) == 1:
            return Padding(mask.name, hiding[0])
    return Padding(main.name, 0) if main.is_token_ids and _tests_for_zero(network) else None


def _hiding_values(network: Network, output: str, mask: str) -> list[int]:
    """The values of a mask at which a position leaves the output at the other positions alone."""
    main, rows = network.inputs[0], network.rows[0]
    session = trial_session(network.survey(rows, network.probe)[output])
    feeds, axis = trial_feeds(network.inputs, rows, network.probe), main.axes.index("token")
    length, changed = feeds[main.name].shape[axis], feeds[main.name].copy()
    hidden = np.moveaxis(changed, axis, 0)[length // 2]
    hidden[:] = 1 - hidden

    def hides(value: int) -> bool:
        feeds[mask][:] = (np.arange(length) == length // 2) == value
        moved = ~np.isclose(session.run(feeds)[0], session.run(feeds | {main.name: changed})[0], rtol=1e-5, atol=1e-7)
        for along in (axis for axis, size in enumerate(moved.shape) if size == length and moved.ndim > 2):
            moved = np.delete(moved, length // 2, along)
        return not moved.any()

    return list(filter(hides, (0, 1)))


def _tests_for_zero(network: Network) -> bool:
    ids = network.tensors[network.inputs[0].name]
    copies = {ids}
    for call in ids.op.tape:
        if call.reads and call.reads[0] in copies:
            if call.op_type in ("Cast", "Reshape", "Unsqueeze"):
                copies.add(call.outputs[0])
            against = call.reads[-1]
            is_zero = against.is_constant and against.size == 1 and not against.value.any()
            compares = call.op_type == "Cast" or (call.op_type in ("Equal", "Greater") and is_zero)
            if compares and call.outputs[0].dtype == bool:
                return True
    return False
