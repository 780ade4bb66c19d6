"""Finished points, one file each, named by a hash of all that they depend on."""

from pathlib import Path

import msgspec

from shardsat.base.errors import InputError
from shardsat.base.files import write_whole
from shardsat.tasks.sweep.points import FORMAT, Finished


class Store:
    """With no folder, points are kept in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder / "points"
        self._in_memory: dict[str, bytes] = {}
        if self._folder:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make the folder {self._folder} ({error.strerror}). Choose another.") from None

    def get(self, key: str) -> Finished | None:
        """A file that is damaged, or that holds another point, counts as absent."""
        try:
            text = (self._folder / f"{key}.json").read_bytes() if self._folder else self._in_memory[key]
            found = msgspec.json.decode(text, type=Finished)
        except (OSError, KeyError, msgspec.DecodeError):
            return None
        return found if (found.key, found.format) == (key, FORMAT) else None

    def put(self, text: bytes) -> Finished:
        found = msgspec.json.decode(text, type=Finished)
        if self._folder:
            write_whole(self._folder / f"{found.key}.json", [text])
        else:
            self._in_memory[found.key] = text
        return found
