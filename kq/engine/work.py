"""Finished work, kept in the run folder as it completes, so that the same request resumes where it stopped."""

import contextlib
import io
import json
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kq.engine.outcome import Columns, Outcome
from kq.errors import Error
from kq.report.privacy import quotes_text

FILE = "work/finished.sqlite"  # docs/reports.md defines the format
SIGNATURE = int.from_bytes(b"kqwk")
VERSION = 1


class Work:
    """Records are only ever added, each in a transaction, so neither a kill nor a second run can spoil them.

    Without a folder, and for an empty key, it keeps nothing.
    """

    def __init__(self, folder: Path | None, *, keeps_inputs: bool = True) -> None:
        self.keeps_inputs = keeps_inputs
        self._path = folder and folder / FILE
        self._database = None
        if self._path:
            if self._path.parent.is_file():
                raise Error(f"kq keeps finished work in {self._path.parent}, which is a file. Choose another folder.")
            with self._guard(), contextlib.ExitStack() as unless_ours:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(self._path, timeout=600)
                unless_ours.callback(self._database.close)
                self._claim(self._database)
                unless_ours.pop_all()

    def __bool__(self) -> bool:
        return self._database is not None

    def pieces(self, key: str, samples: Sequence[int]) -> list[tuple[list[int], Columns]]:
        """What is stored for any of the samples: their positions in `samples`, and their results."""
        wanted = {sample: position for position, sample in enumerate(samples)}
        pieces = []
        for stored, arrays in self._read(key):
            if rows := [row for row, sample in enumerate(stored) if sample in wanted]:
                columns: Any = {name: array[rows] for name, array in arrays.items()}
                pieces.append(([wanted.pop(stored[row]) for row in rows], columns))
        return pieces

    def add_piece(self, key: str, samples: list[int], columns: Columns) -> None:
        self._write(key, samples, columns)

    def outcome(self, key: str) -> Outcome | None:
        for rows, arrays in self._read(key):
            pictures: Any = {name[0]: arrays.pop(name).tobytes() for name in list(arrays) if len(name) == 1}
            return Outcome(rows, arrays, pictures)
        return None

    def add_outcome(self, key: str, outcome: Outcome) -> None:
        if self and key and (self.keeps_inputs or not outcome.pictures):  # they may show the inputs
            pictures = {(caption,): np.frombuffer(bytes(png), np.uint8) for caption, png in outcome.pictures.items()}
            self._write(key, outcome.rows, {**outcome.arrays, **pictures})

    def commit(self) -> None:
        if self._database:
            with self._guard():
                self._database.commit()

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _claim(self, database: sqlite3.Connection) -> None:
        """Set up an empty database, and refuse any that is not kq's own."""
        database.execute("BEGIN IMMEDIATE")
        questions = ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
        signature, version, tables = (database.execute(question).fetchone()[0] for question in questions)
        if not (signature or tables):
            database.execute(f"PRAGMA application_id = {SIGNATURE}")
            database.execute(f"PRAGMA user_version = {VERSION}")
            database.execute("CREATE TABLE finished (key TEXT, record BLOB, checksum INTEGER)")
            database.execute("CREATE INDEX by_key ON finished (key)")
        elif (signature, version) != (SIGNATURE, VERSION):
            writer = "another version of kq" if signature == SIGNATURE else "another program"
            raise Error(f"{self._path} was written by {writer}. Move it away, or choose another folder.")
        database.commit()

    def _read(self, key: str) -> Iterator[tuple[Any, dict[Any, np.ndarray]]]:
        if self._database and key:
            with self._guard():
                query = "SELECT record, checksum FROM finished WHERE key = ? ORDER BY rowid"
                records = self._database.execute(query, [key]).fetchall()
            for record, checksum in records:
                if zlib.crc32(record) != checksum:  # a damaged record is computed again
                    continue
                stream = io.BytesIO(record)
                head, names = json.loads(stream.readline())
                yield head, {tuple(name): np.load(stream, allow_pickle=False) for name in names}

    def _write(self, key: str, head: Any, arrays: Mapping[Any, np.ndarray]) -> None:
        """A record is a line of JSON, and then each array in the .npy format."""
        if self._database and key and (self.keeps_inputs or not any(map(quotes_text, arrays.values()))):
            stream = io.BytesIO()
            stream.write(json.dumps([head, list(arrays)]).encode() + b"\n")
            for array in arrays.values():
                np.save(stream, array, allow_pickle=False)
            record = stream.getbuffer()
            # A record of over 1 GB is computed again instead.
            with self._guard(), contextlib.suppress(sqlite3.DataError, OverflowError):
                self._database.execute("INSERT INTO finished VALUES (?, ?, ?)", [key, record, zlib.crc32(record)])

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise Error(
                f"Cannot write to {self._path}: {error}. Free some space or check the permissions, "
                "and the same request will resume."
            ) from error
        except sqlite3.DatabaseError as error:
            raise Error(f"{self._path} is damaged: {error}. Move it away, and the work will be done again.") from error
