"""`export.json`: what an export takes and returns, and what made it."""

from typing import Annotated, Any

import msgspec

from tensorferry import documents

FILE = "export.json"
GRAPH = "saved_model.pb"
DEFAULT = "serving_default"
"""The signature that TF Serving calls when a request names none."""


class Interface(msgspec.Struct):
    function: str
    inputs: Any
    outputs: Any


class Description(Interface, omit_defaults=True):
    """As an interface, it is the first of its `signatures`."""

    format: str
    platforms: Annotated[list[str], msgspec.Meta(min_length=1)]
    jax_version: str
    tensorflow_version: str | None = None
    mesh: dict[str, Annotated[int, msgspec.Meta(ge=1)]] = {}
    signatures: dict[str, Interface] = {}

    def encode(self) -> bytes:
        return documents.pretty(msgspec.to_builtins(self))


def of(signatures: dict[str, Interface], **fields: Any) -> Description:
    first = next(iter(signatures.values()))
    return Description(first.function, first.inputs, first.outputs, signatures=signatures, **fields)
