import functools
import itertools

import numpy as np
import onnx
import pytest
import torch
from kq_attribution import gradcam, interactions, saliency

import kq

SMALL = kq.load(kq.testing.image_model())
DATA = kq.testing.image_data(6)
BATCH = DATA.prepare(SMALL.signature).batch(range(6))


def twin():
    convolutions = [torch.nn.Conv2d(channels, 16, 3, 2, 1, bias=False) for channels in (2, 16)]
    head, w = torch.nn.Linear(16, 3, bias=False), SMALL.weights
    for module, weight in zip([*convolutions, head], (w["w1"], w["w2"], w["w3"].T), strict=True):
        module.weight.data = torch.tensor(weight)
    blocks = (torch.nn.Sequential(convolution, torch.nn.ReLU()) for convolution in convolutions)
    return torch.nn.Sequential(*blocks, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    return kq.load(model)


def perceptron(width, activation="Tanh"):
    nodes = f"a = MatMul(x, w)  h = {activation}(a)  y = MatMul(h, v)"
    text = f"(float[N, {width}] x) => (float[N, 2] y) {{ {nodes} }}"
    return graph(text, w=normal(width, 5) / 2, v=normal(5, 2, seed=1))


@pytest.mark.parametrize("metric", ["saliency", "gradcam", "interactions"])
def test_keeps_the_contract(metric):
    kq.testing.check_metric(metric, data=DATA)
    kq.testing.check_metric(metric, model=kq.testing.text_model(), data=kq.testing.text_data())


@pytest.mark.parametrize("target", ["predicted", "label", 2])
def test_the_maps_are_captums(target):
    from captum.attr import LayerGradCam, Saliency

    net, x = twin(), torch.tensor(BATCH.inputs, requires_grad=True)
    classes = {"predicted": net(x).argmax(1), "label": BATCH.labels.tolist(), 2: 2}[target]
    report = kq.measure(SMALL, DATA, {x: {"target": target} for x in (saliency, gradcam)}, layers=["first", "second"])
    expected = Saliency(net).attribute(x, classes).amax(1)
    np.testing.assert_allclose(report.array("saliency", "map"), expected, atol=1e-6)
    for name, block in zip(("first", "second"), net, strict=False):
        expected = LayerGradCam(net, block).attribute(x, classes, relu_attributions=True)[:, 0].detach()
        assert expected.any()
        np.testing.assert_allclose(report.array("gradcam", "map", name), expected, atol=1e-6)


def test_a_single_logit_explains_both_classes():
    model = graph("(float[N, 2] x) => (float[N, 1] y) { z = MatMul(x, w)  y = Sigmoid(z) }", w=[[1], [-2]])
    report = kq.measure(model, np.array([[3, 1], [1, 3]]), {saliency: {}, interactions: {"baseline": 0}})
    np.testing.assert_allclose(report.array("saliency", "map"), [[1, 2], [1, 2]])
    np.testing.assert_allclose(report.array("interactions", "shapley"), [[3, -2], [-1, 6]])


def test_a_target_that_is_no_class_is_refused():
    with pytest.raises(kq.Error, match="has 3 classes"):
        kq.measure(SMALL, DATA, {saliency: {"target": 3}})


def test_gradcam_plus_plus_weights_by_the_derivatives_of_the_exponential_score():
    net = twin().double()
    a = net[0](torch.tensor(BATCH.inputs).double())
    [g] = torch.autograd.grad(net[1:](a)[:, 0].sum(), a)
    alpha = (g**2 / (2 * g**2 + a.sum((2, 3), keepdim=True) * g**3)).nan_to_num()
    expected = ((alpha * g.relu()).sum((2, 3), keepdim=True) * a).sum(1).detach()
    report = kq.measure(SMALL, DATA, {gradcam: {"plus": True, "target": 0}}, layers="first")
    np.testing.assert_allclose(report.array("gradcam", "map"), expected, atol=1e-5)


def test_channels_last_gives_the_same_maps():
    last = kq.testing.image_model()
    last.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("pixels", 1, ["N", 16, 16, 2]))
    transpose = functools.partial(onnx.helper.make_node, "Transpose")
    last.graph.node[2].input[0] = "back"
    last.graph.node.insert(2, transpose(["turned"], ["back"], perm=[0, 3, 1, 2]))
    last.graph.node.insert(2, transpose(["first"], ["turned"], perm=[0, 2, 3, 1]))
    last.graph.node.insert(0, transpose(["pixels"], ["image"], perm=[0, 3, 1, 2]))
    found = kq.measure(last, BATCH.inputs.transpose(0, 2, 3, 1), [saliency, gradcam, interactions], layers="turned")
    expected = kq.measure(SMALL, BATCH.inputs, [saliency, gradcam, interactions], layers="first")
    for key in (("saliency", "map"), ("gradcam", "map"), ("interactions", "shapley")):
        np.testing.assert_allclose(found.array(*key), expected.array(*key), atol=1e-5)


def test_a_vision_transformer_has_patch_maps_but_none_at_its_last_block():
    model = graph(
        """(float[N, 3, 8, 12] x) => (float[N, 2] y)
        <int64[3] flat = {0, 5, 6}, int64[6] pads = {0, 1, 0, 0, 0, 0}, int64 zero = {0}, int64[1] one = {1}> {
            a = Conv <strides = [4, 4]> (x, w)  b = Reshape(a, flat)  c = Transpose <perm = [0, 2, 1]> (b)
            d = Pad(c, pads)  early = MatMul(d, eye)
            mixed = ReduceMean(early, one)  e = Add(early, mixed)  late = MatMul(e, eye)
            token = Gather <axis = 1> (late, zero)  y = MatMul(token, v)
        }""",
        w=normal(5, 3, 4, 4),
        eye=np.eye(5),
        v=normal(5, 2),
    )
    x = normal(4, 3, 8, 12)
    report = kq.measure(model, x, {gradcam: {"target": 0}}, layers=["early", "late"])
    evidence = np.einsum("nchw,c->nhw", model.activations(x, "a")["a"], normal(5, 2)[:, 0]) / 7
    np.testing.assert_allclose(report.array("gradcam", "map", "early"), evidence.clip(0), atol=1e-5)
    late = report.table.set_index("layer").loc["late"]
    assert late.status == "undefined"
    assert "last block" in late.reason


def test_gradcam_is_scored_on_the_part_that_a_model_crops_and_mirrors():
    model = graph(
        """(float[N, 1, 8, 12] x) => (float[N, 2] y) <int64[1] start = {7}, int64[1] end = {-99}, int64[1] axis = {3},
            int64[1] back = {-1}> {
            a = Slice(x, start, end, axis, back)  b = Conv <strides = [4, 2]> (a, w)
            c = GlobalAveragePool(b)  d = Flatten(c)  y = MatMul(d, v)
        }""",
        w=np.ones((1, 1, 4, 2)),
        v=[[1, 0]],
    )
    x = np.zeros((2, 1, 8, 12), np.float32)
    x[..., 4:, :2] = 1
    report = kq.measure(model, kq.Dataset(x, masks=x[:, 0] > 0), gradcam, layers="b")
    assert report.value("gradcam", "foreground") == pytest.approx(1)
    np.testing.assert_array_equal(report.array("gradcam", "map")[0] > 0, [[0, 0, 0, 0], [1, 0, 0, 0]])
    np.testing.assert_allclose(report.array("gradcam", "extent")[0], [[0, 1], [0, 2 / 3]])


def test_gradcam_is_undefined_where_positions_form_no_map():
    text = """(float[N, 1, 4, 4] x) => (y) <int64[3] tokens = {0, 4, 2}> {
        a = Flatten(x)  b = MatMul(a, w)  c = Reshape(b, tokens)  d = Flatten(c)  y = MatMul(d, v) }"""
    x = normal(3, 1, 4, 4)
    data = kq.Dataset(x, masks=x[:, 0] > 0)
    table = kq.measure(graph(text, w=normal(16, 8), v=normal(8, 2)), data, gradcam, layers="c").table
    assert set(table.status) == {"undefined"} and table.reason.str.contains("no map").all()


def test_a_map_that_ignores_the_object_has_no_excess():
    middle = np.zeros((16, 16))
    middle[5:11, 5:11] = 1
    text = "(float[N, 2, 16, 16] x) => (float[N, 1] y) { h = Mul(x, gain)  f = Flatten(h)  y = MatMul(f, w) }"
    model = graph(text, gain=middle, w=np.ones((512, 1)))
    data = kq.testing.image_data()
    report = kq.measure(model, data, saliency)
    masks = data.prepare(model.signature).batch(range(len(data))).masks
    assert report.value("saliency", "foreground") == pytest.approx((masks * middle).sum() / 36 / len(data))
    assert report.value("saliency", "excess_foreground") == pytest.approx(0, abs=1e-6)
    assert report.value("saliency", "spread") == pytest.approx(36 / 256)


def test_a_map_that_follows_the_object_has_excess():
    text = "(float[N, 1, 16, 16] x) => (float[N, 1] y) { h = Relu(x)  p = GlobalAveragePool(h)  y = Flatten(p) }"
    data = kq.Dataset(BATCH.masks[:, None] - 0.5, masks=BATCH.masks)
    report = kq.measure(graph(text), data, [saliency, gradcam], layers="h")
    for metric in ("saliency", "gradcam"):
        assert report.value(metric, "foreground") == pytest.approx(1)
        assert report.value(metric, "excess_foreground") > 0.6


def test_an_empty_map_is_undefined():
    report = kq.measure(SMALL.with_weights({"w3": np.zeros((16, 3))}), DATA, [saliency, gradcam], layers="first")
    assert report.value("saliency", "magnitude") == 0
    assert set(report.table[report.table.quantity != "magnitude"].status) == {"undefined"}


@pytest.mark.parametrize("width", [6, 12])
def test_pairs_are_shapiqs_exact_interaction_index(width):
    import shapiq

    model, x = perceptron(width), normal(1, width, seed=2)
    exact = shapiq.ExactComputer(n_players=width, game=lambda present: model.predict(x * present)[:, 0])("SII", 2)
    pairs = list(itertools.combinations(range(width), 2))
    expected = np.array([exact[pair] for pair in pairs])
    report = kq.measure(model, x, {interactions: {"target": 0, "baseline": 0, "draws": 48, "groups": [[1, 4]]}})
    found, error = (report.array("interactions", name)[0][*np.transpose(pairs)] for name in ("pairs", "pair_error"))
    assert report.value("interactions", "benefit") == pytest.approx(found[pairs.index((1, 4))], abs=1e-5)
    assert report.value("interactions", "strength") == pytest.approx(np.sqrt(np.mean(expected**2)), rel=0.2)
    if width == 6:
        np.testing.assert_allclose(found, expected, atol=1e-5)
        np.testing.assert_allclose(report.array("interactions", "shapley")[0], [exact[i,] for i in range(6)], atol=1e-5)
    else:
        assert np.linalg.norm(found - expected) == pytest.approx(np.linalg.norm(error), rel=0.4)


def test_an_additive_model_has_no_interactions():
    report = kq.measure(perceptron(14, "Identity"), normal(3, 14), interactions)
    assert report.table.value.abs().max() < 1e-5
    assert set(report.table.status) == {"ok"}


def products():
    """Of five tokens, y = 3 t0 t1 - 2 t3 t4 + t0 + t1 + t2 + t3 + t4."""
    form = np.zeros((5, 5))
    form[0, 1], form[3, 4] = 3, -2
    text = """(int64[N, 5] input_ids) => (float[N, 1] y) <int64[1] one = {1}> {
        embedded = Gather(table, input_ids)  t = Flatten(embedded)
        a = MatMul(t, form)  b = Mul(a, t)  c = Add(b, t)  y = ReduceSum(c, one)
    }"""
    return graph(text, table=np.ones((9, 1)), form=form)


def test_a_groups_significance_counts_the_interactions_that_cancel_in_its_benefit():
    report = kq.measure(products(), np.arange(5)[None], {interactions: {"groups": [[0, 1, 3, 4], [1, 2]]}})
    np.testing.assert_allclose(report.array("interactions", "groups"), [[[3 - 2, 3 + 2], [0, 0]]], atol=1e-6)


def test_the_tree_joins_the_interacting_tokens_first():
    report = kq.measure(products(), np.arange(5)[None], interactions)
    merges = report.array("interactions", "tree")[0]
    np.testing.assert_allclose(merges[:2], [[3, 4, 5, -2], [0, 1, 2, 3]], atol=1e-6)
    assert report.array("interactions", "brackets")[0] == "(((0 1) 2) (3 4))"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"grid": 8}, "up to 62 units"), ({"groups": [[0, 9]]}, "below 9"), ({"baseline": [1, 2]}, "broadcast")],
)
def test_impossible_interactions_are_refused(options, message):
    with pytest.raises(kq.Error, match=message):
        kq.measure(SMALL, DATA, {interactions: options})


def test_the_words_in_brackets_are_left_out_with_the_inputs():
    subject = kq.testing.text_model(), kq.testing.text_data(2), interactions
    kept, bare = ({key[3] for key in kq.measure(*subject, keep_inputs=x).arrays} for x in (True, False))
    assert kept - bare == {"brackets"}


def test_a_pretrained_model_reads_not_bad_as_one_phrase():
    model = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    report = kq.measure(model, ["it is not bad"], [interactions, saliency])
    assert "(not bad)" in report.array("interactions", "brackets")[0]
    assert np.nanargmax(report.array("interactions", "pairs")[0, 3]) == 4
    assert np.isfinite(report.array("saliency", "map")).sum() == 6
