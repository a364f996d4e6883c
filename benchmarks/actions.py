"""Each action through the command, with its start-up and its report, and through the API in a running process.

The hub's models are exported beforehand. To run only some groups: python -m benchmarks.actions NAME ...
"""

import compileall
import importlib.metadata
import itertools
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

import kq
from benchmarks.harness import RESNET18, Row, assets, command, timed
from benchmarks.repair import Calibration

RNG = np.random.default_rng(0)
FRESH = "FRESH"  # stands for a new path in each round
WIDTH, DEPTHS = 32, (30, 300)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder, self._numbers = folder, itertools.count()

    def fresh(self) -> Path:
        return self.folder / f"out{next(self._numbers)}"

    def row(self, job: str, call: Callable[[], object], *line: object, rounds: int = 1, note: str = "") -> Row:
        runs = [command(*(self.fresh() if x == FRESH else x for x in line)) for _ in range(rounds)]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        api = statistics.median(timed(call)[0] for _ in range(rounds))
        return Row(job, seconds, note=f"{api:.2g} s through the API; {peak:.2f} GB{note and f'; {note}'}")

    def scenes(self, count: int) -> Path:
        with np.load(kq.demo.SCENES) as file:
            inputs = file["pixels"][:count, None] / np.float32(255)
            np.savez(path := self.folder / f"scenes{count}.npz", inputs=inputs, labels=file["labels"][:count])
        return path

    def rows(self, count: int) -> Path:
        inputs, path = RNG.standard_normal((count, WIDTH), np.float32), self.folder / f"rows{count}.npz"
        np.savez(path, inputs=inputs, labels=inputs[:, :4].argmax(axis=1))
        return path

    def chain(self, depth: int) -> Path:
        """A classifier of tables, whose layers are named block0 and so on."""
        weights = {f"w{n}": np.linalg.qr(RNG.normal(size=(WIDTH, WIDTH)))[0] * 1.1 for n in range(depth)}
        names = ["x", *(f"block{n}" for n in range(depth))]
        body = "\n".join(f"m{n} = MatMul({names[n]}, w{n})\n{names[n + 1]} = Tanh(m{n})" for n in range(depth))
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 20]> chain (float[N, {WIDTH}] x) => (float[N, 4] y)'
            f"{{{body}\ny = MatMul({names[-1]}, head)}}"
        )
        for name, array in (weights | {"head": RNG.normal(size=(WIDTH, 4))}).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
        kq.export(model, path := self.folder / f"chain{depth}.onnx", task="classification")
        return path

    def measured(
        self, job: str, model: object, data: Path, metric: str, out: Path | None = None, **more: object
    ) -> Row:
        def call() -> object:
            return kq.measure(model, data, metric, out=out or self.fresh())

        return self.row(job, call, "measure", model, data, "-m", metric, "-o", out or FRESH, **more)


def small(bench: Bench) -> Iterator[Row]:
    model, broken, few, some = kq.demo.MODEL, kq.demo.BROKEN_INT8, bench.scenes(20), bench.scenes(64)
    job = "The fixed cost: `kq measure`, `success_rate` of the demo on 20 scenes, with the page"
    yield bench.measured(job, model, few, "success_rate", rounds=5, note="the target is 1 s")
    yield bench.row("`kq layers`, the demo", lambda: kq.load(model).select(), "layers", model, rounds=3)
    yield bench.row("`kq export`, the demo", lambda: kq.export(model, bench.fresh()), "export", model, "-o", FRESH)
    kq.measure(model, few, "sid", out=(run := bench.fresh()))
    yield bench.measured("Resuming a finished `sid`, 20 scenes", model, few, "sid", run)
    yield bench.row("`kq report`, opening that run", lambda: str(kq.Report.open(run)), "report", run)
    yield bench.row("and saving a copy", lambda: kq.Report.open(run).save(bench.fresh()), "report", run, "-o", FRESH)
    yield bench.row(
        "`kq compare`, `harm` of the demo's broken int8 copy, 64 scenes",
        lambda: kq.compare([model, broken], some, "harm", out=bench.fresh()),
        *("compare", model, broken, some, "-m", "harm", "-o", FRESH),
    )
    yield bench.row(
        "`kq repair` of that copy",
        lambda: kq.repair(model, broken, some, out=bench.fresh()),
        *("repair", model, broken, some, "-o", FRESH),
    )
    (checkpoints := bench.fresh()).mkdir()
    loaded = kq.load(model)
    for epoch in range(10):
        shrunk = {name: loaded.weights[name] * (epoch + 1) / 10 for name in loaded.trainable}
        kq.export(loaded.with_weights(shrunk), checkpoints / f"epoch{epoch}.onnx")
    yield bench.row(
        "`kq timeline`, `probe` over ten checkpoints of the demo, 64 scenes",
        lambda: kq.timeline(checkpoints, some, "probe", out=bench.fresh()),
        *("timeline", checkpoints, some, "-m", "probe", "-o", FRESH),
    )


def depth(bench: Bench) -> Iterator[Row]:
    """Ten times the layers should take at most ten times as long."""
    models, data = [bench.chain(count) for count in DEPTHS], bench.rows(64)
    jobs: dict[str, Callable[[Path], kq.Report]] = {
        "`probe` of all": lambda x: kq.measure(x, data, "probe", layers="block*", out=bench.fresh()),
        "`gmi` of all": lambda x: kq.measure(x, data, "gmi", layers="block*", out=bench.fresh()),
        "`sid` of the default six of": lambda x: kq.measure(x, bench.rows(8), "sid", out=bench.fresh()),
    }
    for name, job in jobs.items():
        _, shallow, deep = (timed(lambda job=job, x=x: job(x))[0] for x in (models[0], *models))
        note = f"{deep / shallow:.1f} times as long as with {DEPTHS[0]} layers; linear time gives at most 10"
        yield Row(f"{name} {DEPTHS[1]} layers, through the API", deep, note=note)


def large(bench: Bench) -> Iterator[Row]:
    job, model, rows = "`kq measure`, `success_rate` on 200,000 rows of a table", bench.chain(3), bench.rows(200_000)
    yield bench.measured(job, model, rows, "success_rate", run := bench.fresh())
    yield bench.row("`kq report`, opening that run", lambda: str(kq.Report.open(run)), "report", run)
    photographs, whole, broken = assets() / "data/pets/images", bench.folder / "float.onnx", bench.folder / "int8.onnx"
    kq.export(RESNET18, whole)
    yield bench.row("`kq layers`, ResNet-18", lambda: kq.load(whole).select(), "layers", whole)
    yield bench.row("`kq export`, ResNet-18", lambda: kq.export(whole, bench.fresh()), "export", whole, "-o", FRESH)
    data = kq.Dataset.read(photographs, limit=32)
    _broken_copy(whole, broken, data)
    yield bench.row(
        "`kq compare`, `harm` of a broken int8 ResNet-18, 32 photographs",
        lambda: kq.compare([whole, broken], data, "harm", out=bench.fresh()),
        *("compare", whole, broken, photographs, "--limit", 32, "-m", "harm", "-o", FRESH),
        note="the target is 10 s",
    )
    yield bench.row(
        "`kq repair` of that copy",
        lambda: kq.repair(whole, broken, data, out=bench.fresh(), tolerance=0.05),
        *("repair", whole, broken, photographs, "--limit", 32, "--tolerance", 0.05, "-o", FRESH),
    )


def _broken_copy(whole: Path, path: Path, data: kq.Dataset) -> None:
    """One activation's range, in the middle of the network, is 100 times too wide."""
    signature = kq.load(whole).signature
    feeds = [{signature.inputs[0].name: data.prepare(signature).batch(range(8)).main}]
    quantization.quant_pre_process(whole, path, skip_symbolic_shape=True)
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(path, path, Calibration(feeds), **options)
    model = onnx.load(path)
    scales = [node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    [scale] = (x for x in model.graph.initializer if x.name == scales[len(scales) // 2])
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(100), scale.name))
    onnx.save(model, path)


def run(*chosen: str) -> Iterator[Row]:
    plugins = (entry.load() for entry in importlib.metadata.entry_points(group="kq"))
    for package in (kq, *plugins):  # as pip does on installing. Python may be set to write no bytecode itself
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    groups = {group.__name__: group for group in (small, depth, large)}
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen or groups:
            yield from groups[name](Bench(Path(tempfile.mkdtemp(dir=folder))))


if __name__ == "__main__":
    for row in run(*sys.argv[1:]):
        print(row, flush=True)
