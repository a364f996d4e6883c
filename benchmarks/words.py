"""word_information's answers on three layers of BERT, beside the authors' 5,000 steps of Adam, and on an int8 twin."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, BertModel

import kq
from benchmarks.harness import Row, assets, timed

BERT = "google-bert/bert-base-uncased"
DEPTHS, SENTENCES, TOKENS = (0, 3, 7), 8, 16
STEPS, SETTLED = 5000, 1000
MINILM = "Xenova/all-MiniLM-L6-v2"


class UpTo(torch.nn.Sequential):
    """BERT from its embedded words to the end of a block."""

    def __init__(self, net: BertModel, depth: int) -> None:
        super().__init__(net.embeddings, *net.encoder.layer[: depth + 1])

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        embeddings, *blocks = self
        return torch.nn.Sequential(*blocks)(embeddings(inputs_embeds=embedded))


def adam(net: BertModel, corpus: torch.Tensor, depth: int) -> np.ndarray:
    """Sigma for the corpus's first sentence. The last steps are averaged, as one step's sigma still jitters."""
    features = (hidden := UpTo(net, depth))(corpus)
    spread, cap = features.flatten(0, 1).std(dim=0, correction=0), 10 * corpus.std()
    raw = torch.zeros(1, TOKENS, 1, requires_grad=True)
    optimiser, levels = torch.optim.Adam([raw], 0.01), []
    for _ in range(STEPS):
        optimiser.zero_grad()
        sigma = cap * raw.sigmoid()
        change = hidden(corpus[:1] + sigma * torch.randn_like(corpus[:1])) - features[:1]
        ((change / spread).square().mean() - 0.1 * sigma.log().mean()).backward()
        optimiser.step()
        levels.append(sigma.detach().log().numpy().ravel())
    return np.exp(np.mean(levels[-SETTLED:], axis=0))


def rounded() -> Row:
    """Rounding is no knowledge, so an int8 file should give its float twin's sigma."""
    tokenizer, layers = AutoTokenizer.from_pretrained(MINILM), ["encoder.layer.2", "encoder.layer.5"]
    texts = pd.read_csv(assets() / "data/sst2/labels.csv")["text"]
    sentences = [text for text in texts if len(tokenizer(text).input_ids) == 14][:4]
    data = kq.Dataset(dict(tokenizer(sentences, return_tensors="np")))
    files = [hf_hub_download(MINILM, f"onnx/{name}.onnx") for name in ("model", "model_quantized")]
    seconds, reports = timed(lambda: [kq.measure(file, data, "word_information", layers=layers) for file in files])
    notes = []
    for layer in layers:
        exact, int8 = (np.log(report.array("word_information", "sigma", layer)).ravel() for report in reports)
        notes.append(
            f"{layer}: {np.exp(np.mean(int8 - exact)):.2f} times, correlation {np.corrcoef(exact, int8)[0, 1]:.2f}"
        )
    return Row("word_information, MiniLM in float and int8, 4 sentences", seconds, note="; ".join(notes))


def run() -> Iterator[Row]:
    yield rounded()
    torch.manual_seed(0)
    tokenizer, net = AutoTokenizer.from_pretrained(BERT), BertModel.from_pretrained(BERT).eval().requires_grad_(False)
    texts = pd.read_csv(assets() / "data/sst2/labels.csv")["text"]
    sentences = [text for text in texts if len(tokenizer(text).input_ids) == TOKENS][:SENTENCES]
    corpus = net.embeddings.word_embeddings(torch.tensor(tokenizer(sentences).input_ids))

    model = kq.load(f"hf:{BERT}")
    layers = model.select([f"*encoder.layer.{depth}" for depth in DEPTHS])
    ours, report = timed(lambda: kq.measure(model, sentences, "word_information", layers=layers))
    theirs, notes = 0.0, []
    for depth, layer in zip(DEPTHS, layers, strict=True):
        seconds, expected = timed(partial(adam, net, corpus, depth))
        theirs += seconds
        ratio = report.array("word_information", "sigma", layer)[0] / expected
        off, shape = np.abs(ratio - 1), np.abs(ratio / np.exp(np.log(ratio).mean()) - 1)
        notes.append(f"layer {depth}: {off.mean():.1%} off, at most {off.max():.1%}, {shape.mean():.1%} in shape alone")
    job = f"word_information, BERT, a sentence of {TOKENS} tokens, 3 layers"
    yield Row(job, ours / SENTENCES, theirs, f"the authors' {STEPS:,} single steps", note="; ".join(notes))
