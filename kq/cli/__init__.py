"""The command line: parses, calls the library, prints. The library is imported late, so that --help is instant."""

import atexit
import gc
import logging
import os
import sys
import traceback
from contextlib import redirect_stdout
from typing import Any, TextIO

import typer
from typer.core import TyperGroup

import kq
from kq.cli import demo, describe, doctor, files, repair, run
from kq.errors import Error, printable


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes the arguments, which a shell may have filled with any files' names."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):
                vars(error)["message"] = printable(vars(error)["message"])
            raise


app = typer.Typer(
    cls=_Commands,
    help="Measure how much each layer of a trained neural network knows, and where in the input.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
MEASURING = demo.demo, run.measure, run.compare, run.timeline, repair.repair
for command in (*MEASURING, describe.layers, describe.metrics, files.export, files.report, doctor.doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kq {kq.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    pass


class _Stderr(logging.Handler):
    """Looks the stream up for each line, as a progress bar stands in for it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)


class _Stdout:
    """Names come from other people's files, so no command may print their control characters."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(printable(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _spare_the_collector() -> None:
    """The libraries' objects live as long as the process. Scanning them, while they load and at exit, takes 0.6 s."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)  # Python's last collections run even if the collector is disabled


def main() -> None:
    """Results go to stdout, and all else to stderr. A user's mistake is one message, with no traceback."""
    _spare_the_collector()
    log = logging.getLogger("kq")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.DEBUG if os.environ.get("KQ_DEBUG") else logging.INFO)
    try:
        with redirect_stdout(_Stdout(sys.stdout)):
            app()
    except Error as error:
        print(printable(f"kq: {error}"), file=sys.stderr)
        sys.exit(1)
    except Exception:
        sys.exit(printable(traceback.format_exc()))
    except SystemExit as stop:
        if stop.code == 130:  # Ctrl-C. Finished work is stored, so there is no need to wait for running tasks
            print("\nkq: interrupted. With -o, the same command resumes.", file=sys.stderr, flush=True)
            os._exit(130)
        raise
