import ast
from pathlib import Path

import pytest

import kq

PACKAGE = Path(kq.__file__).parent
# From the top down, as in docs/architecture.md. A part may import only from those after it.
PARTS = """__main__ cli metrics _public testing studies api engine hooks fitting perturb contract options
model passes distortion noise compiler autodiff convert demo report graph data runtime result signature
errors""".split()  # noqa: SIM905
FRAMEWORKS = {"torch", "tensorflow", "keras", "tf2onnx", "jax", "flax", "jax2onnx", "transformers"}
FILES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_downwards(path):
    part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    names = [name.split(".") for name in imports(path)]
    inside = {name[1] for name in names if name[0] == "kq" and len(name) > 1}
    allowed = {"metrics", "fitting"} if part == "metrics" else PARTS[PARTS.index(part) :]
    assert inside <= set(allowed)
    outside = {name[0] for name in names}
    assert part == "runtime" or "onnxruntime" not in outside
    assert part == "convert" or outside.isdisjoint(FRAMEWORKS)
