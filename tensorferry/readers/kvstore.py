"""Where each key of an Orbax item is stored: in an OCDBT database, or as a file of its own.

TensorStore decodes the OCDBT index. The values are then plain file ranges, so a missing or short data file is found
before any tensor is read, and a chunk can be streamed.
"""

from functools import cache
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from tensorferry.errors import CorruptCheckpointError
from tensorferry.serializer.ocdbt import MANIFEST
from tensorferry.storage.paths import AnyPath, File, files_under, inside, open_file


class Extent(NamedTuple):
    file: File
    offset: int
    length: int


Value: TypeAlias = bytes | Extent


def size_of(value: Value) -> int:
    return len(value) if isinstance(value, bytes) else value.length


def part_of(value: Value, start: int, length: int) -> Value:
    return (
        value[start : start + length] if isinstance(value, bytes) else Extent(value.file, value.offset + start, length)
    )


def bytes_of(value: Value) -> bytes:
    return value if isinstance(value, bytes) else value.file.read(value.offset, value.length)


def file_stamps(values: dict[str, Value]) -> str:
    """Text that changes with any of the files."""
    return repr(sorted((key, value.file.stamp) for key, value in values.items() if isinstance(value, Extent)))


def list_values(folder: AnyPath) -> dict[str, Value]:
    if (folder / MANIFEST).exists():
        return _list_ocdbt(folder)
    if any(folder.glob("ocdbt.process_*")):
        raise CorruptCheckpointError(f"{folder} has no {MANIFEST}: its save or copy did not finish.")
    return {name: Extent(file := open_file(path), 0, file.size) for name, path in files_under(folder).items()}


def _list_ocdbt(folder: AnyPath) -> dict[str, Value]:
    import tensorstore

    @cache
    def file_at(base: str, relative: str) -> File:
        return open_file(inside(folder, unquote(base) + unquote(relative)))

    values: dict[str, Value] = {}
    pending: list[tuple[str, bytes]] = []

    def visit(location: str, prefix: bytes) -> None:
        for entry in tensorstore.ocdbt.dump(store, location).result()["entries"]:
            if "location" in entry:
                pending.append((entry["location"], prefix + entry["subtree_common_prefix"]))
            elif "inline_value" in entry:
                values[(prefix + entry["key"]).decode()] = entry["inline_value"]
            else:
                _, base, relative, offset, length = entry["indirect_value"].split(":")
                key = (prefix + entry["key"]).decode()
                try:
                    values[key] = Extent(file_at(base, relative), int(offset), int(length))
                except CorruptCheckpointError as error:
                    raise CorruptCheckpointError(f"Tensor {key.rpartition('/')[0]!r} is damaged: {error}") from None

    try:
        store = tensorstore.KvStore.open({"driver": "file", "path": f"{folder}/"}).result()
        root = tensorstore.ocdbt.dump(store).result()["versions"][-1]["root"]
        if "location" in root:
            pending.append((root["location"], b""))
        while pending:  # a recursive closure would hold `values` while the cycle collector is paused
            visit(*pending.pop())
    except ValueError as error:
        reason = str(error).partition(" [")[0]
        raise CorruptCheckpointError(f"The OCDBT index of {folder} is damaged or incomplete: {reason}") from None
    return values
