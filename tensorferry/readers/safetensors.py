"""Read one safetensors file, or a Hugging Face folder of them."""

import re

from xxhash import xxh3_128_hexdigest

from tensorferry import documents
from tensorferry.checkpoint import Array, Checkpoint, Leaves
from tensorferry.dtypes import FROM_SAFETENSORS
from tensorferry.errors import CorruptCheckpointError, RequestError, listing
from tensorferry.readers.file_tensor import FileTensor
from tensorferry.readers.side_files import huggingface_files
from tensorferry.serializer import header
from tensorferry.storage.paths import AnyPath, File, children_of, inside, map_over, open_file, read_metadata

_SHARD_NAME = re.compile(r".*-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors")


def read(path: AnyPath) -> Checkpoint:
    paths, weight_map = ([path], {}) if path.is_file() else _data_files(path)
    files = [open_file(each) for each in paths]
    places = {name: inside(path, name) for name in set(weight_map.values())}
    leaves: Leaves = {}
    for file, tensors in zip(files, map_over(_tensors, files), strict=True):
        ours = {name for name, listed in places.items() if listed == file.path}
        for name, tensor in tensors.items():
            if name in weight_map and weight_map[name] not in ours:
                continue  # the index chooses between copies
            if (name,) in leaves:
                raise CorruptCheckpointError(f"Two files in {path} hold {name!r}, and the index names neither.")
            leaves[(name,)] = Array(tensor)
    if missing := [name for name in weight_map if (name,) not in leaves]:
        raise CorruptCheckpointError(
            f"The index of {path} lists {listing(missing)}, but {weight_map[missing[0]]} does not hold that. "
            "The index and the files come from different saves."
        )
    stamp = repr([(file.path.name, file.stamp) for file in files] + [len(leaves)])
    side_files = {} if path.is_file() else huggingface_files(path)
    return Checkpoint(leaves, side_files=side_files, stamp=xxh3_128_hexdigest(stamp.encode()))


def _data_files(folder: AnyPath) -> tuple[list[AnyPath], dict[str, str]]:
    """The files that make up the model, and the index if there is one. Stray files are ignored."""
    single = folder / header.SINGLE_FILE
    indexes = children_of(folder, header.INDEX) or children_of(folder, "*.safetensors.index.json")
    if len(indexes) == 1:
        index = documents.decode_edited(read_metadata(indexes[0]), header.Index, indexes[0], CorruptCheckpointError)
        paths = [inside(folder, name) for name in sorted(set(index.weight_map.values()))]
        if not single.exists() or single in paths:
            return paths, index.weight_map
        if any(path.exists() for path in paths):
            raise CorruptCheckpointError(
                f"{folder} holds both {single.name} and the files of {indexes[0].name}. One of them is left from an "
                "earlier save: remove it."
            )
    if single.exists():
        return [single], {}
    paths = [path for path in children_of(folder, "*.safetensors") if not path.name.startswith(".")]
    if any(_SHARD_NAME.fullmatch(path.name) for path in paths) and not indexes:
        raise CorruptCheckpointError(f"{folder} holds shards but no {header.INDEX}: its save or copy did not finish.")
    if len(paths) != 1:
        raise RequestError(f"{folder} holds {listing([path.name for path in paths])}. Name the file that you mean.")
    return paths, {}


def _tensors(file: File) -> dict[str, FileTensor]:
    entries, data_start = header.read(file)
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        if entry.dtype not in FROM_SAFETENSORS:
            raise CorruptCheckpointError(f"Tensor {name!r} in {file.path} has the unsupported dtype {entry.dtype}.")
        tensor = FileTensor(name, FROM_SAFETENSORS[entry.dtype], entry.shape, file, data_start + end)
        if entry.data_offsets != (end, end + tensor.nbytes):
            raise CorruptCheckpointError(
                f"The header of {file.path} is damaged: tensor {name!r} should be at bytes "
                f"{(end, end + tensor.nbytes)}, not {entry.data_offsets}."
            )
        tensors[name] = tensor
        end += tensor.nbytes
    if data_start + end != file.size:
        raise CorruptCheckpointError(f"{file.path} is damaged: it has bytes that belong to no tensor.")
    return tensors
