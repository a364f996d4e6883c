"""Measure how much each layer of a trained neural network knows, and where in the input."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from kq import demo as demo, fitting as fitting, testing as testing
    from kq.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the library on first use, so that `kq --help` starts at once."""
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    if importlib.util.find_spec(f"kq.{name}"):
        return importlib.import_module(f"kq.{name}")
    public = {key: x for key, x in vars(importlib.import_module("kq.api")).items() if not key.startswith("_")}
    if name != "__all__" and name not in public:
        raise AttributeError(f"module 'kq' has no attribute {name!r}")
    globals().update(public)
    return public.get(name, list(public))


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "demo", "fitting", "testing"]
