"""Change one file of a checkpoint, mostly so that it still parses and the change reaches the code behind the parser."""

import copy
import json
import struct
from contextlib import suppress

import msgpack
from xxhash import xxh3_64_intdigest

NUMBERS = [0, 1, 2, 3, -1, -2, 255, 10**6, 2**31, 2**32, 10**12, 2**63 - 1, 2**63, 2**64 - 1, -(2**63), 0.5, 1e300]
TEXTS = [
    "",
    " ",
    "a",
    ".",
    "..",
    "/",
    "a/b",
    "a/",
    "\0",
    "é",
    "²",
    "-1",
    "0",
    "9" * 12,
    "9" * 5000,
    "a" * 300,
    "*",
    "[",
]
TEXTS += ["{", "{0}", "{layer}", "(", "a " * 40 + "!", "not " * 2000, "__metadata__", "../outside/model.safetensors"]
TEXTS += ["float32", "bool", "int4", "complex128", "O", ">f4", "f4,(", "scalar", "prng_key", "ragged", "sparse_csr"]
TEXTS += ["dense", "numpy_scalar", "BCSR", "COO", "coo_array", "csr_matrix", "string", "None", "Explicit", "Manual"]
CONTAINERS = [[], {}, [[]], [0], [-1], [None], ["a"], [0, 2**62], [2**40], [1] * 40, [1] * 70, [1, 1], {"a": 1}]
VALUES = [None, True, False, *NUMBERS, *TEXTS, *CONTAINERS]
# What `json.dumps` would not write.
_RAW = ["NaN", "-Infinity", "1e999", "1" + "0" * 400, "9" * 5000, '"\\ud800"']
_RAW += [
    text for depth in (300, 900, 5000) for text in ("[" * depth + "]" * depth, '{"a":' * depth + "0" + "}" * depth)
]
_HOLE = "<raw>"


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _choose(places, chance):
    """A rare field is as likely as one that every record has."""
    by_field = {}
    for parent, key in places:
        by_field.setdefault((key, type(parent[key])), []).append((parent, key))
    return chance.choice(chance.choice([places, chance.choice(list(by_field.values()))]))


def mutated(document, chance, optional=(), values=VALUES):
    """A copy with a change or two. `optional` names fields that the document may have and does not."""
    root = [copy.deepcopy(document)]
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        (parent, key), (other, other_key) = _choose(places, chance), chance.choice(places)
        old, value = parent[key], copy.deepcopy(chance.choice([chance.choice(values)] * 3 + [other[other_key]]))
        match chance.choice(["replace", "replace", "alike", "alike", "alike", "delete", "add", "rename"]):
            case "delete" if parent is not root:
                del parent[key]
            case "add" if isinstance(parent, dict):
                parent[chance.choice([*optional, other_key]) if optional else other_key] = value
            case "add" if parent is not root:
                parent.insert(key, copy.deepcopy(old))
            case "rename" if isinstance(parent, dict):
                parent[chance.choice([each for each in values if isinstance(each, str)])] = parent.pop(key)
            case "alike" if isinstance(old, str) and old.startswith('{"'):  # Orbax keeps a sharding as JSON in a string
                with suppress(ValueError):
                    parent[key] = json.dumps(mutated(json.loads(old), chance))
            case "alike" if alike := [each for each in values if type(each) is type(old)]:
                parent[key] = copy.deepcopy(chance.choice(alike))
            case _:
                parent[key] = value
    return root[0]


def garbled(data, chance):
    start = chance.randrange(len(data) + 1)
    filler = chance.choice([b"", b"\0", b"\xff" * 4, b"\x91" * 3000, chance.randbytes(1), chance.randbytes(8)])
    return data[:start] + filler + data[start + chance.choice([len(filler), len(filler), 1, len(data)]) :]


def json_file(data, chance, optional=()):
    text = json.dumps(mutated(json.loads(data), chance, optional, VALUES + [_HOLE] * 12))
    return text.replace(f'"{_HOLE}"', chance.choice(_RAW)).encode()


def safetensors_file(data, chance):
    end = 8 + struct.unpack_from("<Q", data)[0]
    entries = json.loads(data[8:end])
    if chance.random() < 0.5:  # a tensor with no elements fits the file, whatever else is said of it
        entries["empty"] = {"dtype": "F32", "shape": [0, 1], "data_offsets": [0, 0]}
    header = json_file(json.dumps(entries), chance)
    return struct.pack("<Q", len(header)) + header + data[end:]


def msgpack_file(data, chance):
    def opened(code, payload):
        return {"extension": code, "fields": msgpack.unpackb(payload, ext_hook=opened)}

    def closed(node):
        if isinstance(node, dict) and node.get("extension") in (1, 2, 3, 4):
            return msgpack.ExtType(int(node["extension"]), msgpack.packb(closed(node.get("fields"))))
        if isinstance(node, dict):
            return {key: closed(child) for key, child in node.items()}
        return list(map(closed, node)) if isinstance(node, list) else node

    tree = msgpack.unpackb(data, ext_hook=opened, strict_map_key=False)
    optional = ["__msgpack_chunked_array__", 5, -1, 2**40, 0.5]
    return msgpack.packb(closed(mutated(tree, chance, optional, [*VALUES, b"", "//GDAPlaceholder:../outside"])))


def reseal(folder):
    """Make the checksums of the manifest and the side files right again, and their number, as far as can be told."""
    data, sidecar = (folder / "tensorferry.json").read_bytes(), folder / "tensorferry.checksums"
    sums = [number for (number,) in struct.iter_unpack("<Q", sidecar.read_bytes())]
    sums[0] = xxh3_64_intdigest(data)
    with suppress(Exception):
        manifest = json.loads(data)
        first = 1 + len(manifest["files"])
        entries = sum(
            1 + len(leaf.get("other_shards") or ()) for leaf in manifest["leaves"] if not leaf.get("constant")
        )
        sums = (sums + [0] * entries)[: first + len(manifest["side_files"]) + entries]
        for position, name in enumerate(manifest["side_files"], first):
            if name in (path.relative_to(folder).as_posix() for path in folder.rglob("*")):
                sums[position] = xxh3_64_intdigest((folder / name).read_bytes())
    sidecar.write_bytes(struct.pack(f"<{len(sums)}Q", *sums))
