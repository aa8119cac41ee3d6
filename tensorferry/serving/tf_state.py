"""What a traced TensorFlow function depends on besides its graph: tables, assets and variables."""

import gc
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorferry.errors import RequestError
from tensorferry.serving.extra import tensorflow

_REFUSED = {
    "PyFunc": "calls Python, which a SavedModel cannot. Write it with TensorFlow's operations",
    **dict.fromkeys(["InitializeTable", "LookupTableImport"], "builds a table. Build the table outside the function"),
}


def owners(concrete: Any, name: str) -> list[Any]:
    """The objects to save with the function. Raises if it depends on something that cannot be saved."""
    tf = tensorflow()
    captured = {id(tensor): tensor for tensor in concrete.captured_inputs}
    kinds = (tf.saved_model.Asset, tf.saved_model.experimental.TrackableResource)
    # A graph knows only the tensors that it captured, and TensorFlow keeps no record of the objects that own them.
    candidates = [each for each in gc.get_objects() if issubclass(type(each), kinds)] if captured else []
    found = [each for each in candidates if not captured.keys().isdisjoint(map(id, vars(each).values()))]
    owned = {id(value) for each in found for value in vars(each).values()}

    nodes = [node for body in _bodies(concrete) for node in body.node_def]
    for part, problem in _REFUSED.items():
        if any(part in node.op for node in nodes):
            raise RequestError(f"{name} {problem}.")
    if any(node.op == "ReadFile" for node in nodes):
        texts = [text for node in nodes if node.op == "Const" for text in node.attr["value"].tensor.string_val]
        loose = [tensor for key, tensor in captured.items() if key not in owned and tensor.dtype == tf.string]
        texts += [text for tensor in loose for text in tf.reshape(tensor, [-1]).numpy()]
        if path := next(filter(os.path.isfile, texts), None):
            raise RequestError(
                f"{name} reads {os.fsdecode(path)}, which a server will not have. "
                "Wrap the path in a tf.saved_model.Asset, outside the function."
            )
    order = {key: position for position, key in enumerate(captured)}
    found.sort(key=lambda each: (min(order.get(id(v), len(order)) for v in vars(each).values()), type(each).__name__))
    return [*found, *concrete.variables]


def content(concrete: Any, saved: list[Any]) -> Iterator[bytes]:
    """Bytes that differ if the function's behaviour may. `saved` is what `owners` gave."""
    tf, bodies = tensorflow(), _bodies(concrete)
    for body in bodies:
        # Functions and captured tensors are named with a number that counts all that the process has made.
        yield re.sub(r'(?m)^(\s*name: ".*)_\d+"$', r"\1", f"{body.node_def}{sorted(body.ret.items())}").encode()
    tensors = [tensor for tensor in concrete.captured_inputs if tensor.dtype != tf.resource]
    # A table's file counts too, since a process keeps the table that it first read from a path.
    parts = (part for each in saved for part in tf.train.TrackableView(each).descendants())
    for each in (*saved, *(part for part in parts if isinstance(part, tf.saved_model.Asset))):
        if isinstance(each, tf.saved_model.Asset):
            path = Path(os.fsdecode(each.asset_path.numpy()))
            yield path.read_bytes() if path.is_file() else secrets.token_bytes()
        elif isinstance(each, tf.Variable):
            tensors.append(each)
        elif hasattr(each, "export"):
            yield repr(sorted(zip(*(part.numpy().tolist() for part in each.export()), strict=True))).encode()
        elif not isinstance(each, tf.lookup.StaticVocabularyTable):  # that one's inner table is among `saved`
            yield secrets.token_bytes()  # its state cannot be read, so it is never taken to be unchanged
    yield from (tf.io.serialize_tensor(tensor).numpy() for tensor in tensors)


def _bodies(concrete: Any) -> list[Any]:
    library = concrete.graph.as_graph_def().library.function
    return [concrete.function_def, *library]
