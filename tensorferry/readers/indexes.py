"""Check the indexes through which Orbax and safetensors readers find the data that we wrote."""

from collections.abc import Mapping

from xxhash import xxh3_64

from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.errors import CorruptCheckpointError, listing
from tensorferry.readers import formats, orbax, safetensors
from tensorferry.serializer.header import INDEX, SINGLE_FILE
from tensorferry.storage.paths import AnyPath, inside, map_over, open_file
from tensorferry.tensor import IO_BYTES

_REMEDY = "Convert the checkpoint to write a new index."


def check(folder: AnyPath, sums: Mapping[str, int], names: set[str]) -> None:
    """An index with no checksum must open and list `names`. So must an altered safetensors one, which people edit."""
    found = map_over(_checksum, [inside(folder, name) for name in sums])
    altered = {name for name, found_sum in zip(sums, found, strict=True) if found_sum != sums[name]}
    if damaged := sorted(altered - {INDEX}):
        raise CorruptCheckpointError(
            f"The Orbax index of {folder} is damaged: {listing(damaged)} is missing or not as written. {_REMEDY}"
        )
    has_orbax_index = formats.has_orbax_index(folder)
    if has_orbax_index and not sums:
        _require_names("Orbax", orbax.read(folder), folder, names)
    is_settled = INDEX in sums and not altered and not (folder / SINGLE_FILE).exists()  # transformers prefers that file
    if not is_settled and (not has_orbax_index or INDEX in sums or (folder / INDEX).exists()):
        _require_names("safetensors", safetensors.read(folder), folder, names)


def _checksum(path: AnyPath) -> int | None:
    if not path.is_file():
        return None
    file, digest = open_file(path), xxh3_64()
    for offset in range(0, file.size, IO_BYTES):
        digest.update(file.read(offset, min(IO_BYTES, file.size - offset)))
    return digest.intdigest()


def _require_names(reader: str, view: Checkpoint, folder: AnyPath, names: set[str]) -> None:
    if unshared := names ^ set(map(name_of, view.arrays())):
        raise CorruptCheckpointError(
            f"The {reader} index of {folder} does not agree with its data about {listing(sorted(unshared))}. {_REMEDY}"
        )
