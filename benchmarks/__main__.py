"""Prints the tables of docs/speed.md. Each benchmark has a process of its own, so none inherits another's memory."""

import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef run(" in path.read_text())
OWN_TABLE = "every_metric"

if sys.argv[1:2] == ["--alone"]:
    benchmark = importlib.import_module(f"benchmarks.{sys.argv[2]}")
    if hasattr(benchmark, "HEADER"):
        print(f"\n{benchmark.HEADER}")
    for row in benchmark.run():
        print(row, flush=True)
elif unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark is named {', '.join(unknown)}. There are: {', '.join(NAMES)}.")
else:
    names = sorted(sys.argv[1:] or NAMES, key=OWN_TABLE.__eq__)
    if names != [OWN_TABLE]:
        print(Row.HEADER, flush=True)
    codes = [subprocess.call([sys.executable, "-m", "benchmarks", "--alone", name]) for name in names]
    sys.exit(any(codes))
