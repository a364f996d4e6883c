"""Devices, and the graphs that are compiled for them."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from kq.errors import Error
from kq.runtime import cores, driver
from kq.runtime.program import IR_VERSION, Program
from kq.runtime.refusal import OutOfMemory, RuntimeRefusal, refusals

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
VERSION: str = ort.__version__
BUILD = "gpu" if CUDA in ort.get_available_providers() else "cpu"
GPU_TASKS = 4  # so that some do their arithmetic while one runs. Each keeps its samples in the GPU's memory
CUDA_OPTIONS = {
    # CUDA graphs are not captured: that gained 2-4%, and doubled a graph's memory.
    "use_tf32": 0,  # too coarse for small differences of features
    "cudnn_conv_algo_search": "HEURISTIC",  # timing the algorithms is slow, and its winner varies from run to run
    "arena_extend_strategy": "kSameAsRequested",  # each session has an arena, and doubling them all would waste half
}

Feeds = Mapping[str, np.ndarray]
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Device:
    """Where graphs run.

    Every session has one thread, and the threads share out the rows. That beats threads inside each operator, which
    wait for one another after every node.
    """

    gpu: int | None = None
    threads: int = 1
    memory: int = 0  # the GPU's bytes, and 0 for the CPU
    asked: str = field(default="cpu", compare=False)  # the user's choice, which each worker makes anew
    notes: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def choose(cls, name: str = "auto", threads: int | None = None) -> Self:
        threads = cores.available() if threads is None else threads
        if not isinstance(threads, int) or threads < 1:
            raise Error(f"threads must be a whole number of 1 or more, not {threads!r}.")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
            raise Error(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:INDEX', not {name!r}.")
        gpu = int(name.partition(":")[2] or 0)
        if name == "cpu":
            return cls(None, threads)
        if problem := cuda_problem(gpu):
            if name != "auto":
                raise Error(f"CUDA cannot start: {problem}. `kq doctor` has the remedy, or use the device 'cpu'.")
            notes = (f"The GPU goes unused, as {problem}. `kq doctor` has the remedy.",) if driver.gpus() else ()
            return cls(None, threads, asked=name, notes=notes)
        return cls(gpu, threads, (driver.gpus() or [])[gpu].memory, name)

    @property
    def provider(self) -> str:
        return CPU if self.gpu is None else CUDA

    @property
    def tasks(self) -> int:
        """How many tasks to run at once."""
        return min(self.threads, GPU_TASKS) if self.memory else self.threads

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """On this thread, and on any of the device's threads that no task is using."""
        return cores.share(function, items, self.threads)

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Call into onnxruntime. One thread makes all the calls for a GPU, so one workspace is in use at a time."""
        cores.check_stop()
        with refusals():
            if self.gpu is None:
                return function(*arguments)
            return cores.pool(f"cuda:{self.gpu}", 1).submit(function, *arguments).result()


class Session:
    """A compiled graph. Any number of threads may run it at once.

    `shrink` is called when the memory runs out, and returns whether another try would need less.
    """

    def __init__(
        self, program: Program, device: Device, *, optimise: bool = True, shrink: Callable[[], bool] = bool
    ) -> None:
        self.device, self._shrink = device, shrink
        # onnxruntime may go on reading these arrays, so the session keeps them alive.
        self._weights = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in program.weights.items()}
        self._session = self._call(_load, program.proto.SerializeToString(), self._weights, device, optimise)
        self.shapes = {value.name: tuple(value.shape) for value in self._session.get_inputs()}
        self.inputs = list(self.shapes)
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, feeds: Feeds, outputs: int | None = None) -> list[np.ndarray]:
        """The first `outputs` outputs, or all."""
        return self._call(self._session.run, self.outputs[:outputs], {name: feeds[name] for name in self.inputs})

    def upload(self, feeds: Feeds) -> dict[str, Any]:
        """Put some inputs on the device, where any number of runs can read them."""
        place = ("cpu", 0) if self.device.gpu is None else ("cuda", self.device.gpu)
        arrays = {name: np.ascontiguousarray(feeds[name]) for name in self.inputs if name in feeds}
        return {name: self._call(ort.OrtValue.ortvalue_from_numpy, x, *place) for name, x in arrays.items()}

    def _call(self, function: Callable[..., R], *arguments: Any) -> R:
        try:
            return self.device.call(function, *arguments)
        except OutOfMemory as error:
            error.can_retry = self._shrink()
            raise


def _load(graph: bytes, weights: dict[str, ort.OrtValue], device: Device, optimise: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Where it fuses integer weights into a product, onnxruntime would otherwise round the activations to int8 too.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_external_initializers(list(weights), list(weights.values()))
    cuda = CUDA_OPTIONS | {"device_id": device.gpu}
    providers: list[Any] = [CPU] if device.gpu is None else [(CUDA, cuda)]
    session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    if session.get_providers()[0] != device.provider:
        raise RuntimeRefusal("CUDA's libraries did not load")
    return session


def run_once(model: ir.Model | Program, feeds: Feeds) -> list[np.ndarray]:
    """Run a graph on the CPU without the cost of optimising it."""
    program = model if isinstance(model, Program) else Program.of(model)
    return Session(program, Device(), optimise=False).run(feeds)


@functools.cache
def cuda_problem(gpu: int = 0) -> str:
    """Why CUDA cannot start, or "" where it can. onnxruntime itself would only log a line and use the CPU."""
    gpus = driver.gpus()
    if gpus is None:
        return "no NVIDIA driver was found"
    if gpu >= len(gpus):
        return f"there is no GPU {gpu} among the {len(gpus)} that the driver shows"
    if BUILD != "gpu":
        return "the CPU build of onnxruntime is installed where onnxruntime-gpu should be"
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its failures, and stdout is for results
        ort.preload_dlls()
    ort.set_default_logger_severity(3)  # else each graph warns that CUDA is no plugin
    return self_test(Device(gpu))


def self_test(device: Device) -> str:
    """What goes wrong when cuDNN's and cuBLAS's operators are run as the solver runs them, or ""."""
    text = f"""<ir_version: {IR_VERSION}, opset_import: ["": 20]>
        probe (float[1, 1, 8, 8] x, float[1, 1, 1, 1] w) => (float[1, 1, 8, 8] z) {{
            y = Conv(x, w)
            z = MatMul(y, y)
        }}"""
    try:
        session = Session(Program(onnx.parser.parse_model(text)), device)
        held = session.upload({"w": np.full((1, 1, 1, 1), 2, np.float32)})
        for x in np.random.default_rng(0).random((3, 1, 1, 8, 8), np.float32):
            if not np.allclose(session.run(held | {"x": x})[0], 4 * x @ x, rtol=2e-5):
                return "a test graph gives wrong numbers"
    except RuntimeRefusal as error:
        return " ".join(str(error.__cause__ or error).split())
    return ""
