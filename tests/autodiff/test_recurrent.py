import numpy as np
import pytest
from onnx_text import check, normal, operators, parse, reference, trace

pytestmark = pytest.mark.cuda

STEPS, BATCH, WIDTH, HIDDEN = 5, 3, 4, 2
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X = normal(STEPS, BATCH, WIDTH)


def recurrent(kind, attributes="", *, direction="forward", lengths=None, bare=False, batch_first=False):
    """The sum of the outputs and the final states, so that each one counts."""
    sides, width = 1 + (direction == "bidirectional"), GATES[kind] * HIDDEN
    states = [normal(sides, BATCH, HIDDEN, seed=seed) for seed in (1, 2)]
    h0, c0 = (state.swapaxes(0, 1) for state in states) if batch_first else states
    weights = {"w": normal(sides, width, WIDTH, scale=0.5), "r": normal(sides, width, HIDDEN, scale=0.5)}
    if not bare:
        weights |= {"b": normal(sides, 2 * width, scale=0.5), "n": np.int32(lengths or []), "h0": h0}
        weights |= {"c0": c0, "p": normal(sides, 3 * HIDDEN, scale=0.5)} if kind == "LSTM" else {}
    inputs = ", ".join('""' if name == "n" and not lengths else name for name in weights)
    settings = f'hidden_size = {HIDDEN}, direction = "{direction}", layout = {int(batch_first)}, {attributes}'
    text = f"""(float[?, ?, ?] x) => (float[?, ?, ?, ?] y) {{
        all, h{", c" if kind == "LSTM" else ""} = {kind} <{settings.rstrip(", ")}> (x, {inputs})
        last = Sum(h, {"c" if kind == "LSTM" else "h"})
        spread = Unsqueeze(last, time)
        y = Add(all, spread)
    }}"""
    return parse(text, time=[int(batch_first)], **weights)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("options", [{"bare": True}, {}, {"lengths": [5, 2, 0]}], ids=["bare", "states", "lengths"])
def test_directions_states_and_lengths(kind, direction, options):
    check(recurrent(kind, direction=direction, **options), X)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("GRU", "linear_before_reset = 1"),
        ("LSTM", "input_forget = 1"),
        *((kind, "clip = 0.7") for kind in GATES),
        ("RNN", 'activations = ["Relu"]'),
        ("GRU", 'activations = ["HardSigmoid", "Softsign"]'),
        ("GRU", 'activations = ["Sigmoid", "ScaledTanh"], activation_alpha = [1.5], activation_beta = [0.5]'),
        (
            "LSTM",
            'activations = ["HardSigmoid", "Elu", "Affine"], activation_alpha = [0.1, 0.8, 0.5], '
            "activation_beta = [0.4, 0.2]",
        ),
    ],
)
def test_attributes(kind, attributes):
    check(recurrent(kind, attributes), X)


@pytest.mark.parametrize("kind", GATES)
def test_the_batch_first_layout_which_onnxruntime_lacks(kind):
    time_first = reference(recurrent(kind, direction="bidirectional"))
    model = recurrent(kind, direction="bidirectional", batch_first=True)
    check(model, X.swapaxes(0, 1).copy(), lambda x: time_first(x.swapaxes(0, 1).copy()).transpose(2, 0, 1, 3))


def test_only_a_graph_with_a_gradient_is_unrolled_and_it_projects_its_input_ahead_of_the_steps():
    assert "LSTM" in operators(trace(recurrent("LSTM"), X)[1])
    assert operators(trace(recurrent("LSTM"), X, gradient=True)[1]).count("MatMul") == 2 * (STEPS + 1)
