import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from convert.exported import assert_close, card, layers, outputs, shapes
from PIL import Image

import kq
from kq.convert import export, save
from kq.errors import Error
from kq.signature import Preprocess

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "runs", "the", "grass", "."]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = {"vocab_size": len(WORDS), "max_position_embeddings": 20}
PETS = {"id2label": {0: "cat", 1: "dog", 2: "fish"}}
IDS = np.array([[2, 5, 6, 7, 3], [2, 6, 3, 0, 0]])


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KQ_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


def publish(folder, kind, config, helper=None):
    torch.manual_seed(0)
    config.initializer_range = 0.3
    net = kind(config).eval()
    net.save_pretrained(folder)
    (helper or transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})).save_pretrained(folder)
    return net


def answer(net, **arrays):
    return net(**{name: torch.tensor(array) for name, array in arrays.items()})


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "tiny-bert"
    config = transformers.BertConfig(**SMALL, **TEXT, **PETS)
    return folder, publish(folder, transformers.BertForSequenceClassification, config), export(f"hf:{folder}")


def test_a_text_classifier(bert):
    _, net, model = bert
    assert shapes(model.graph.inputs) == dict.fromkeys(["input_ids", "attention_mask"], ("batch", "tokens"))
    assert_close(outputs(model, IDS, IDS > 0)["logits"], answer(net, input_ids=IDS, attention_mask=IDS > 0).logits)
    words = net.get_input_embeddings()(torch.tensor(IDS))
    assert_close(layers(model, IDS, IDS > 0)["bert.embeddings.word_embeddings"], words)
    gathers = [[value.name for value in node.inputs] for node in model.graph if node.op_type == "Gather"]
    assert ["bert.embeddings.word_embeddings.weight", "input_ids"] in gathers


def test_the_card_holds_tokenizer_and_classes_but_no_path(bert, tmp_path):
    folder, _, model = bert
    tokenizer = card(model).tokenizer
    assert (card(model).name, card(model).classes) == ("tiny-bert", ("cat", "dog", "fish"))
    assert (tokenizer.pad_id, tokenizer.max_length) == (0, 20)
    assert tokenizers.Tokenizer.from_str(tokenizer.definition).encode("A dog runs").ids == IDS[0].tolist()
    save(model, tmp_path / "model.onnx")
    assert folder.parent.name.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_a_cache_hit_imports_no_framework(bert):
    program = f"import sys, kq.convert; kq.convert.export({f'hf:{bert[0]}'!r}); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert not {"torch", "transformers", "keras", "tensorflow", "jax"} & set(imported.split())


def test_changed_contents_miss_the_cache(bert, tmp_path):
    folder = shutil.copytree(bert[0], tmp_path / "tiny-bert")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": dict(enumerate("xyz"))}))
    assert card(export(f"hf:{folder}")).classes == ("x", "y", "z")


def test_a_causal_language_model_has_no_cache_outputs(tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=20, vocab_size=len(WORDS))
    net, model = publish(tmp_path, transformers.GPT2LMHeadModel, config), export(f"hf:{tmp_path}")
    assert shapes(model.graph.outputs) == {"logits": ("batch", "tokens", len(WORDS))}
    assert_close(outputs(model, IDS, IDS > 0)["logits"][1, :3], answer(net, input_ids=IDS[1:, :3]).logits[0])
    assert not card(model).classes


def test_a_masked_language_model_is_its_encoder_with_no_random_pooler(tmp_path):
    publish(tmp_path, transformers.RobertaForMaskedLM, transformers.RobertaConfig(**SMALL, **TEXT, pad_token_id=0))
    model = export(f"hf:{tmp_path}")
    assert shapes(model.graph.outputs) == {"last_hidden_state": ("batch", "tokens", 8)}
    longest = np.full((1, card(model).tokenizer.max_length), 5)
    assert outputs(model, longest, longest > 0)["last_hidden_state"].shape == (1, 19, 8)


@pytest.mark.parametrize(
    ("kind", "settings", "resize"),
    [
        ("ViT", {"size": {"height": 16, "width": 16}}, (16, 16)),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.8}, 20),
        ("Bit", {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}, "do_rescale": False}, 19),
    ],
)
def test_pictures_are_prepared_as_the_processor_does(tmp_path, kind, settings, resize):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", **PETS)
    net = publish(tmp_path / "net", transformers.ResNetForImageClassification, config, processor)
    picture = Image.fromarray(np.random.default_rng(1).integers(0, 256, (53, 38, 3), np.uint8))
    picture.save(tmp_path / "tall.png")
    model = kq.load(f"hf:{tmp_path / 'net'}")
    assert model.signature.card.preprocess.resize == resize
    pixels = processor(picture, return_tensors="np")["pixel_values"].astype(np.float32)
    assert_close(kq.Dataset.read(tmp_path / "tall.png").prepare(model.signature).batch([0]).inputs, pixels)
    assert_close(model.predict(pixels), answer(net, pixel_values=pixels).logits)


def test_a_recipe_that_kq_cannot_follow_is_left_out(tmp_path):
    processor = transformers.MobileViTImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)  # it gives BGR
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    publish(tmp_path, transformers.ResNetModel, config, processor)
    assert card(export(f"hf:{tmp_path}")).preprocess is None


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def pickled_shard(folder):
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"classifier.bias": "part.bin"}}))


def pickle_named_by_the_configuration(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "adapter_model.bin"}))


def own_code(folder):
    (folder / "code.py").write_text("raise SystemExit('this must not run')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))


def deeper(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))


def no_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pickled, "never opens a pickle"),
        (pickled_shard, "not safetensors"),
        (pickle_named_by_the_configuration, "not safetensors"),
        (own_code, "never runs a repository's own code"),
        (deeper, "lack 'bert.encoder.layer.1"),
        (no_tokenizer, "tokenizer"),
    ],
)
def test_unsafe_and_incomplete_folders_are_refused(bert, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(bert[0], tmp_path / "spoilt"))
    with pytest.raises(Error, match=message):
        export(f"hf:{folder}")


def test_a_name_that_is_neither_folder_nor_repository(tmp_path):
    with pytest.raises(Error, match="is no local folder"):
        export(f"hf:{tmp_path / 'absent'}")


def test_resnet_18_by_name():
    model = export("hf:microsoft/resnet-18")
    assert shapes(model.graph.inputs) == {"pixel_values": ("batch", 3, 224, 224)}
    assert card(model).preprocess == Preprocess(
        (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (224, 224), 256, "bicubic"
    )
    assert card(model).classes[1].startswith("goldfish")
    assert "resnet.encoder.stages.3" in card(model).layers
