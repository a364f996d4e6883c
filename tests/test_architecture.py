import ast
from pathlib import Path

import pytest

import kq

PACKAGE = Path(kq.__file__).parent
# From the top down, as in docs/contributing.md. A part may import from its own tier and from those below it.
TIERS = [
    {"__main__", "api", "testing", "cli", "metrics"},
    {"studies", "engine", "report"},
    {"noise", "fitting"},
    {"model", "data", "plugin"},
    {"graph", "autodiff", "convert"},
    {"runtime", "demo", "signature", "errors"},
]
UPWARDS = {"model/adapter.py": {"noise"}}  # `model.distortion` hands over to the noise problem
FRAMEWORKS = {"torch", "tensorflow", "keras", "tf2onnx", "jax", "flax", "jax2onnx", "transformers"}
FILES = sorted(
    path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"
)


def imports(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("file", FILES)
def test_imports_point_downwards(file):
    part = file.partition("/")[0].removesuffix(".py")
    [tier] = [at for at, parts in enumerate(TIERS) if part in parts]
    allowed = {"metrics", "fitting"} if part == "metrics" else set().union(*TIERS[tier:], UPWARDS.get(file, ()))
    assert {name[1] for name in imports(file) if name[0] == "kq" and len(name) > 1} <= allowed
    outside = {name[0] for name in imports(file)}
    assert part == "runtime" or "onnxruntime" not in outside
    assert part == "convert" or outside.isdisjoint(FRAMEWORKS)
