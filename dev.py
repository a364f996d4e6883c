"""Set up a virtual environment in this folder, and run something in it. It needs nothing but Python.

python dev.py demo [OPTIONS]      the demo, with the core alone
python dev.py test [PYTEST ARGS]  ruff, mypy and every test, with all the frameworks
python dev.py bench [NAMES]       the benchmarks
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))

CORE = [["-e", ROOT]]
EVERYTHING = [
    ["torch==2.13.0", f"--editable={ROOT}[hub,keras,jax,dask,dev]", *(f"--editable={path}[test]" for path in PLUGINS)],
    # jax2onnx asks for the CPU build of onnxruntime, which would overwrite the GPU build.
    ["--no-deps", "jax2onnx==0.20.*"],
]


def run(*command: object) -> None:
    if code := subprocess.call(list(map(str, command)), cwd=ROOT):
        sys.exit(code)


def environment(name: str, installs: list[list[object]]) -> Path:
    """The environment's Python. It is installed again only when what it depends on has changed."""
    folder = ROOT / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    recipes = b"".join((project / "pyproject.toml").read_bytes() for project in [ROOT, *PLUGINS])
    wanted, stamp = hashlib.sha256(recipes + repr(installs).encode()).hexdigest(), folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}", file=sys.stderr)
        if not stamp.exists():  # else this may be the very Python that is running
            venv.create(folder, with_pip=True)
        for arguments in installs:
            run(python, "-m", "pip", "install", "--quiet", *arguments)
        stamp.write_text(wanted)
    return python


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("kq needs Python 3.11 or later.")
    if "KQ_ASSETS" in os.environ:
        os.environ["KQ_ASSETS"] = str(Path(os.environ["KQ_ASSETS"]).resolve())
    task, *rest = sys.argv[1:] or [""]
    if task == "demo":
        run(environment(".venv", CORE), "-m", "kq", "demo", *rest)
    elif task == "test":
        python = environment(".venv-test", EVERYTHING)
        for check in (
            ["ruff", "check"],
            ["ruff", "format", "--check"],
            ["mypy"],
            ["pytest", "-n2", "--dist=loadfile", *rest],
        ):
            run(python, "-m", *check)
    elif task == "bench":
        run(environment(".venv-test", EVERYTHING), "-m", "benchmarks", *rest)
    else:
        sys.exit(__doc__)
