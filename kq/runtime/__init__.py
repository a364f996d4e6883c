"""Runs ONNX graphs. The only part of kq that knows onnxruntime."""

from kq.runtime.program import IR_VERSION, NEWEST_OPSET, Program
from kq.runtime.refusal import OutOfMemory, RuntimeRefusal
from kq.runtime.session import BUILD, CPU, CUDA, VERSION, Device, Feeds, Session, cuda_problem, run_once
