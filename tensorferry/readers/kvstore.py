"""Where each key of an Orbax item is stored: in an OCDBT database, or as a file of its own.

TensorStore decodes the OCDBT index. The values are then plain file ranges, so a missing or short data file is found
before any tensor is read, and a chunk can be streamed.
"""

from functools import cache
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from tensorferry.errors import CorruptCheckpointError
from tensorferry.serializer.ocdbt import MANIFEST
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, File, inside, map_over, open_file, open_files, read_metadata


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
    files = open_files(folder)
    values: dict[str, Value] = {name: Extent(file, 0, file.size) for name, file in files.items()}
    if isinstance(folder, GcsPath):  # or each array would wait for its own
        names = [name for name in files if name.endswith((".zarray", "zarr.json"))]
        values |= zip(names, map_over(lambda file: file.read(), [files[name] for name in names]), strict=True)
    return values


def _list_ocdbt(folder: AnyPath) -> dict[str, Value]:
    import tensorstore

    @cache
    def file_at(base: str, relative: str) -> File:
        return open_file(inside(folder, unquote(base) + unquote(relative)))

    values: dict[str, Value] = {}
    pending: list[tuple[str, bytes]] = []

    def decode(name: str, data: bytes, location: str | None = None) -> Any:
        """TensorStore is handed the bytes, so it never opens a file or needs an identity of its own."""
        store = tensorstore.KvStore.open({"driver": "memory"}).result()
        store[name] = data
        return tensorstore.ocdbt.dump(store, location).result()

    def visit(location: str, prefix: bytes) -> None:
        kind, base, relative, offset, length = location.split(":")
        node = file_at(base, relative).read(int(offset), int(length))
        for entry in decode(unquote(base + relative), node, f"{kind}:{base}:{relative}:0:{length}")["entries"]:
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
        root = decode(MANIFEST, read_metadata(folder / MANIFEST))["versions"][-1]["root"]
        if "location" in root:
            pending.append((root["location"], b""))
        while pending:  # a recursive closure would hold `values` while the cycle collector is paused
            visit(*pending.pop())
    except ValueError as error:
        reason = str(error).partition(" [")[0]
        raise CorruptCheckpointError(f"The OCDBT index of {folder} is damaged or incomplete: {reason}") from None
    return values
