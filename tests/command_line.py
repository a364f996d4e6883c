"""Runs the command in this process."""

import io
import logging
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from kq import cli


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def run(line):
    """`line` is what follows `kq` in a shell."""
    log, out, err = logging.getLogger("kq"), io.StringIO(), io.StringIO()
    with (
        mock.patch.multiple(log, handlers=[], propagate=False, level=log.level),
        mock.patch.object(cli, "_spare_the_collector"),
        mock.patch("sys.argv", ["kq", *shlex.split(line)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        cli.main()
    return Finished(stop.value.code, out.getvalue(), err.getvalue())
