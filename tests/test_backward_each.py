"""Several cotangents that share a forward pass."""

import numpy as np
import pytest
from nets import graph

import kq

rng = np.random.default_rng(0)
FORKED = graph(
    """(float[N, 3, 8, 8] x) => (float[N, 16] y) {
        s = Mul(x, x)  c = Conv<pads = [1, 1, 1, 1]>(s, w)  r = Relu(c)
        a, b = Split<axis = 1, num_outputs = 2>(r)  p = Mul(a, b)  g = GlobalAveragePool(p)  y = Flatten(g) }""",
    w=rng.normal(size=(32, 3, 3, 3)),
)


@pytest.mark.parametrize(
    ("network", "x"),
    [
        (FORKED, rng.normal(size=(5, 3, 8, 8)).astype(np.float32)),
        (kq.testing.text_model(), (rng.integers(1, 9, (3, 6)), np.ones((3, 6), int))),
    ],
)
def test_each_gradient_is_that_of_a_pass_of_its_own(network, x):
    model = kq.load(network)
    cotangents = rng.normal(size=(3, *model.scores(x).shape))
    expected = np.array([model.backward(x, one).gradients[model.entry] for one in cotangents])
    assert expected.any()
    np.testing.assert_allclose(model.backward_each(x, cotangents), expected, atol=1e-5 * np.abs(expected).max())
    with pytest.raises(kq.Error, match="must have the shape"):
        model.backward_each(x, cotangents[..., 1:])
