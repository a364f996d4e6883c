"""Runs a file as its user would: onnxruntime's own loader and settings, on one thread of the CPU."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

from kq.runtime.refusal import refusals
from kq.runtime.session import CPU, Feeds


def plain_session(path: Path) -> Callable[[Feeds], list[np.ndarray]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with refusals():
        session = ort.InferenceSession(path, options, providers=[CPU])
    return refusals()(lambda feeds: session.run(None, feeds))
