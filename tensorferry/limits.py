"""How large an input may be. Each limit is well above real use: see docs/limits.md."""

import math

MAX_HEADER_BYTES = 100_000_000  # the safetensors library refuses more
MAX_METADATA_BYTES = 1_000_000_000  # Orbax takes about 400 bytes to describe a tensor
MAX_TENSORS = 2_000_000  # the largest open models have about 150,000
MAX_DEPTH = 200  # real trees have about ten levels, and Python's stack has room for 1,000 calls
MAX_DIMENSIONS = 64  # NumPy refuses more
MAX_ELEMENTS = 2**44  # the stacked experts of a model with a trillion parameters have about 2**38
MAX_CHUNKS = 1_000_000  # Orbax writes one for each device, or for each few megabytes
MAX_PADDED_ELEMENTS = 2**28  # in a chunk that is larger than its tensor, which Orbax does not write
MAX_DEVICES = 2**17  # in the mesh of an export; the largest pod has about 2**13
MAX_PROGRAM_ARGUMENTS = 2**16  # jax.export stores their positions in 16 bits
MAX_VOCABULARY = 2**24  # the largest in use are about 2**18


def shape_fault(shape: tuple[int, ...]) -> str | None:
    """What is wrong with a shape, as the end of a sentence about its tensor."""
    if len(shape) > MAX_DIMENSIONS:
        return f"has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}"
    if min(shape, default=0) < 0:
        return f"has the shape {shape}, with a negative size"
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:  # an axis of size 0 does not excuse the others
        return f"has the shape {shape}, and the limit is {MAX_ELEMENTS:,} elements"
    return None
