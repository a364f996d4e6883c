"""What shortens a command's start and exit. It changes the whole process, so the library itself does none of it."""

import atexit
import functools
import gc
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

ONLY_NOTED = ("Max", "Min", "Mod", "floor", "sqrt")  # onnx_ir puts these of sympy's in a table as it loads


def spare_the_collector() -> None:
    """The libraries' objects live as long as the process. Scanning them, while they load and at exit, takes 0.6 s."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)  # Python's last collections run even if the collector is disabled


def without_sympy(command: Callable[..., None]) -> Callable[..., None]:
    """onnx_ir imports sympy for arithmetic on sizes that kq never asks for, and that is a sixth of a short command.

    So onnx_ir alone is handed a stand-in, which imports sympy as soon as it is used.
    """

    @functools.wraps(command)
    def started(**arguments: Any) -> None:
        if "sympy" not in sys.modules:
            sys.modules["sympy"] = stand_in = _StandIn("sympy")
            vars(stand_in).update({name: functools.partial(stand_in.call, name) for name in ONLY_NOTED})
            try:
                importlib.import_module("onnx_ir")
            finally:
                stand_in.step_aside()
        command(**arguments)

    return started


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        self.step_aside()
        return getattr(importlib.import_module(self.__name__), name)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return self.__getattr__(name)(*arguments, **keywords)

    def step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
