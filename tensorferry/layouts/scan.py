"""Between MaxText's scanned layers, which are stacked on axis 1, and its unscanned ones.

Gemma 3 scans blocks of six layers: `layers/layers_<j>` stacks layers j, j + 6, and so on, and the layers that do not
fill a block lie unstacked in `layers_remainder`.
"""

import re
from collections import defaultdict

from tensorferry.derived import Taken
from tensorferry.errors import MappingError
from tensorferry.layouts.mapping import Tensors, stack
from tensorferry.tensor import Tensor

_AXIS = 1
_GEMMA3_BLOCK = 6
_GEMMA3_ONLY = "/pre_ffw_norm/"

_UNSCANNED = re.compile(r"decoder/layers[_/](\d+)/(.+)")
_SCANNED = re.compile(r"decoder/layers/(?:layers_(\d+)/)?(.+)")
_REMAINDER = re.compile(r"decoder/layers_remainder/layers_(\d+)/(.+)")


def unscan(tensors: Tensors) -> Tensors:
    """Every layer under `decoder/layers_<i>`, whichever form it came in."""
    scanned = {name: match for name in tensors if not _UNSCANNED.match(name) and (match := _SCANNED.fullmatch(name))}
    counts = {tensors[name].shape[_AXIS : _AXIS + 1] for name in scanned}
    if len(counts) > 1 or () in counts:
        shapes = {tensors[name].shape[_AXIS : _AXIS + 1]: f"{name!r} {tensors[name].shape}" for name in scanned}
        raise MappingError(
            f"Scanned tensors must all have their layers on axis 1, unlike {' and '.join(shapes.values())}."
        )
    blocks = counts.pop()[0] if counts else 0
    period = 1 + max((int(match[1] or 0) for match in scanned.values()), default=0)

    result: Tensors = {}
    for name, tensor in tensors.items():
        if match := scanned.get(name):
            layers = {block * period + int(match[1] or 0): Taken(tensor, _AXIS, block) for block in range(blocks)}
            found: Tensors = {f"decoder/layers_{number}/{match[2]}": part for number, part in layers.items()}
        elif match := _REMAINDER.fullmatch(name):
            found = {f"decoder/layers_{blocks * period + int(match[1])}/{match[2]}": tensor}
        elif match := _UNSCANNED.fullmatch(name):
            found = {f"decoder/layers_{match[1]}/{match[2]}": tensor}
        else:
            found = {name: tensor}
        if repeated := found.keys() & result.keys():
            raise MappingError(f"The checkpoint holds {min(repeated)!r} twice, once as {name!r}.")
        result |= found
    return result


def scan(tensors: Tensors) -> Tensors:
    result: Tensors = {}
    by_leaf: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _UNSCANNED.fullmatch(name):
            by_leaf[match[2]][int(match[1])] = tensor
        else:
            result[name] = tensor
    count = 1 + max((max(layers) for layers in by_leaf.values()), default=0)
    in_blocks = any(_GEMMA3_ONLY in name for name in tensors)
    for leaf, layers in by_leaf.items():
        if len(layers) < count:
            raise MappingError(f"Only {len(layers)} of {count} layers have {leaf!r}, so they cannot be scanned.")
        ordered = [layers[number] for number in range(count)]
        if not in_blocks:
            result[f"decoder/layers/{leaf}"] = stack(leaf, ordered, _AXIS)
            continue
        full = count - count % _GEMMA3_BLOCK
        for phase in range(_GEMMA3_BLOCK if full else 0):
            result[f"decoder/layers/layers_{phase}/{leaf}"] = stack(leaf, ordered[phase:full:_GEMMA3_BLOCK], _AXIS)
        for number, tensor in enumerate(ordered[full:]):
            result[f"decoder/layers_remainder/layers_{number}/{leaf}"] = tensor
    return result
