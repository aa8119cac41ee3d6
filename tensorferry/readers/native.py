"""Read a checkpoint that Tensorferry wrote."""

import struct
from collections.abc import Iterator
from itertools import islice

from xxhash import xxh3_128_hexdigest

from tensorferry import boxes, documents
from tensorferry.checkpoint import COMPOSITE_KINDS, Array, Checkpoint, Leaves, name_of
from tensorferry.dtypes import BY_NAME
from tensorferry.errors import CorruptCheckpointError, listing
from tensorferry.limits import MAX_HEADER_BYTES
from tensorferry.readers.file_tensor import FileTensor
from tensorferry.readers.sharded_tensor import ShardedTensor
from tensorferry.readers.side_files import SideFiles, huggingface_names, is_huggingface_file
from tensorferry.serializer import manifest
from tensorferry.serializer.header import shard_name
from tensorferry.serializer.manifest import CHECKSUMS, COMMIT_MARKER, MANIFEST, Manifest, Record
from tensorferry.storage.paths import AnyPath, File, inside, map_over, open_file, read_metadata
from tensorferry.tensor import Stored


def read(folder: AnyPath) -> Checkpoint:
    described, sidecar = read_manifest(folder)
    if not (folder / COMMIT_MARKER).exists():
        raise CorruptCheckpointError(f"{folder} is incomplete: it has no {COMMIT_MARKER}. Was its copy interrupted?")
    if wrong := [name_of(record.path) for record in described.leaves if not _is_coherent(record)]:
        raise CorruptCheckpointError(f"{folder / MANIFEST} is damaged: the fields of {listing(wrong)} do not agree.")
    sums = list(struct.unpack_from(f"<{len(sidecar) // 8}Q", sidecar))
    position = 1 + len(described.files) + len(described.side_files)
    blocks = sum(r.block_count() * (1 + len(r.other_shards or ())) for r in described.leaves if not r.constant)
    if len(sidecar) != 8 * (position + blocks):
        raise CorruptCheckpointError(f"{folder / CHECKSUMS} is damaged or truncated: it has the wrong length.")

    files = [open_file(inside(folder, each.name)) for each in described.files]
    header_sizes = {
        file: min(each.header_size, MAX_HEADER_BYTES + 8) for file, each in zip(files, described.files, strict=True)
    }
    found_sums = map_over(lambda file: manifest.checksum(file.read(0, header_sizes[file])), files)
    for file, expected, found_sum, header_sum in zip(files, described.files, found_sums, sums[1:], strict=False):
        if file.size > expected.size or found_sum != header_sum:
            raise CorruptCheckpointError(
                f"{file.path} is not as it was written: its size or the checksum of its header differs. "
                f"If another program replaced it on purpose, delete {MANIFEST} from the folder."
            )

    leaves: Leaves = {}
    block_sums = iter(sums[position:])
    try:
        for record in described.leaves:
            if record.constant:
                leaves[record.path] = record.constant
                continue
            tensor = _tensor(record, files, block_sums)
            sharding = None if record.sharding is None else described.shardings[record.sharding]
            leaves[record.path] = Array(tensor, record.kind, sharding, record.key_impl, record.composite)
    except (LookupError, ValueError) as error:
        raise CorruptCheckpointError(f"{folder / MANIFEST} refers to something unknown: {error}.") from None
    if len(leaves) < len(described.leaves):
        raise CorruptCheckpointError(f"{folder / MANIFEST} is damaged: two of its leaves have one path.")

    side_sums: dict[str, int | None] = dict(zip(described.side_files, sums[1 + len(files) :], strict=False))
    # A Hugging Face folder's config and tokenizer are the user's to edit, add and remove.
    editable = huggingface_names(folder)
    owned = {name: side_sums[name] for name in side_sums if not is_huggingface_file(name)}
    return Checkpoint(
        leaves,
        metadata=described.metadata,
        provenance=described.provenance,
        side_files=SideFiles(folder, owned | dict.fromkeys(editable)),
        stamp=xxh3_128_hexdigest(sidecar),
        indexes=described.indexes,
    )


def _is_coherent(record: Record) -> bool:
    is_plain = record.shard is None and record.block is None
    return (is_plain or record.is_tiled()) and record.kind not in COMPOSITE_KINDS


def _tensor(record: Record, files: list[File], sums: Iterator[int]) -> Stored:
    name, dtype, count = name_of(record.path), BY_NAME[record.dtype], record.block_count()
    if record.shard is None:
        where = (files[record.file], record.offset, record.block, list(islice(sums, count)))
        return FileTensor(name, dtype, record.shape, *where)
    places = [(record.file, record.offset), *(record.other_shards or ())]
    shards = [
        FileTensor(shard_name(name, box), dtype, record.shard, files[file], at, record.block, list(islice(sums, count)))
        for box, (file, at) in zip(boxes.tiles(boxes.whole(record.shape), record.shard), places, strict=True)
    ]
    return ShardedTensor(record.shape, shards)


def read_manifest(folder: AnyPath) -> tuple[Manifest, bytes]:
    """The manifest, checked, and the sidecar."""
    path = folder / MANIFEST
    data = read_metadata(path)
    version = documents.decode(data, manifest.Version, path).version
    if version not in (manifest.WHOLE_VERSION, manifest.SHARDED_VERSION):
        raise CorruptCheckpointError(
            f"{folder} has format version {version}, and this Tensorferry reads up to {manifest.SHARDED_VERSION}. "
            "Upgrade Tensorferry."
        )
    sidecar = read_metadata(folder / CHECKSUMS)
    if sidecar[:8] != manifest.pack_checksums([manifest.checksum(data)]):
        raise CorruptCheckpointError(f"{path} does not match its checksum in {CHECKSUMS}: one of them is damaged.")
    return documents.decode(data, Manifest, path), sidecar
