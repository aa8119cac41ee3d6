"""A checkpoint's tensors as columns, which are small at any size since few tensors differ in more than their names.

No value of a leaf and none of the user's metadata is taken: a run's config can hold secrets.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tensorferry.checkpoint import Array, Checkpoint, Sharding, TreePath, name_of
from tensorferry.dtypes import NAMES
from tensorferry.tensor import Stored, Tensor, sources


def of(checkpoint: Checkpoint, inputs: Sequence[Checkpoint] = ()) -> dict[str, Any]:
    arrays = checkpoint.arrays()
    contents: dict[str, Any] = {"tensors": _columns(arrays.items())}
    if inputs:
        stored = {leaf.tensor: (path, leaf) for each in inputs for path, leaf in each.arrays().items()}
        contents |= {"sources": _columns(stored.values()), "links": _links(arrays.values(), stored)}
    return {
        "contents": msgspec.Raw(msgspec.json.encode(contents)),
        "format": None if checkpoint.format == "memory" or inputs else checkpoint.format,
        "provenance": checkpoint.provenance,
    }


def _columns(arrays: Iterable[tuple[TreePath, Array]]) -> dict[str, Any]:
    """Tensor `n` has the name `names[n]`, and the rest of its description is `forms[form[n]]`."""
    names, form, forms = [], [], list[dict[str, Any]]()
    numbers: dict[object, int] = {}
    for path, leaf in arrays:
        tensor = leaf.tensor
        number = numbers.setdefault((tensor.dtype, tensor.shape, leaf.sharding, leaf.kind, leaf.composite), len(forms))
        if number == len(forms):
            forms.append(_form(leaf))
        names.append(name_of(path))
        form.append(number)
    return {"names": names, "form": form, "forms": forms}


def _form(leaf: Array) -> dict[str, Any]:
    return {
        "dtype": NAMES[leaf.tensor.dtype],
        "shape": leaf.tensor.shape,
        "bytes": leaf.tensor.nbytes,
        "kind": (leaf.composite or leaf).kind.value,
        "sharding": leaf.sharding and _placement(leaf.sharding),
    }


def _placement(sharding: Sharding) -> str:
    """Mesh axes of size 1 split nothing, and MaxText has a dozen of them, so they are left out."""
    if sharding.device is not None:
        return f"on {sharding.device}"
    sizes = {name: size for name, size in zip(sharding.axis_names, sharding.mesh_shape, strict=False) if size > 1}
    mesh = ", ".join(f"{name}={size}" for name, size in sizes.items())
    splits = [[name for name in ([at] if isinstance(at, str) else at or ()) if name in sizes] for at in sharding.spec]
    if not any(splits):
        return f"replicated on {mesh}" if sizes else "on one device"
    axes = ", ".join(f"({', '.join(names)})" if names[1:] else "".join(names) or "None" for names in splits)
    return f"P({axes}) on {mesh}"


def _links(arrays: Iterable[Array], stored: Iterable[Tensor]) -> list[list[int]]:
    """Each tensor's sources, the main one first. Each is given as a step from the one before, which compresses."""
    rows = {tensor: row for row, tensor in enumerate(stored)}
    links, last = [], 0
    for leaf in arrays:
        steps = []
        for source in [leaf.tensor] if isinstance(leaf.tensor, Stored) else dict.fromkeys(sources(leaf.tensor)):
            if (row := rows.get(source)) is not None:
                steps.append(row - last)
                last = row
        links.append(steps)
    return links
