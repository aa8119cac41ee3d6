"""A processor written in TensorFlow, which a SavedModel can hold."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tensorferry.serving import signature
from tensorferry.serving.extra import tensorflow
from tensorferry.serving.processor import DataProcessor, function_name

_UNKNOWN = "unknown"


class TfDataProcessor(DataProcessor):
    """Wraps `function(*inputs)`. The lookup tables, assets and variables that it uses are found and exported with it.

    TensorFlow does not name the sizes that it cannot infer. A first dimension is taken to be the first input's. To say
    otherwise, or to name the others, give `outputs`: what the function returns, written as `export`'s `inputs` are.
    """

    needs_tensorflow = True

    def __init__(self, function: Callable[..., Any], *, outputs: Any = None, name: str | None = None) -> None:
        super().__init__(name=name or function_name(function))
        tensorflow()
        self._function, self._outputs = function, outputs

    def trace(self, *inputs: Any) -> tuple[Callable[..., Any], Any]:
        concrete, structure = concrete_function(self._function, inputs)

        @functools.wraps(self._function, updated=())
        def function(*arguments: Any) -> Any:
            values = signature.structure(inputs).flatten_up_to(arguments)
            return structure.unflatten(concrete(*map(as_tensor, values, jax.tree.leaves(inputs))))

        return function, self._named(structure.unflatten(concrete.structured_outputs), inputs)

    def _named(self, tensors: Any, inputs: Any) -> Any:
        if self._outputs is not None:
            declared, structure = jax.tree.leaves(signature.parse(self._outputs)), signature.structure(tensors)
            specs = [tensor_spec(array) for array in declared]
            if len(specs) != structure.num_leaves or not all(
                spec.is_compatible_with(tensor) for spec, tensor in zip(specs, jax.tree.leaves(tensors), strict=True)
            ):
                raise TypeError(f"it returns {tensors}, and its `outputs` say {signature.describe(self._outputs)}")
            return structure.unflatten(declared)
        first = next((str(array.shape[0]) for array in jax.tree.leaves(inputs) if array.shape), "")
        batch, numbers = first if first.isidentifier() else "batch", itertools.count(1)

        def text(tensor: Any) -> str:
            if tensor.shape.rank is None:
                raise TypeError("it returns a tensor of unknown rank. Use tf.ensure_shape, or give `outputs`")
            sizes = [
                str(size) if size is not None else f"{_UNKNOWN}{next(numbers)}" if axis else batch
                for axis, size in enumerate(tensor.shape)
            ]
            return f"{tensor.dtype.name}[{', '.join(sizes)}]"

        return signature.parse(jax.tree.map(text, tensors))


def with_shared_sizes(outputs: Any) -> Any:
    """A processor's `outputs`, with the unknown sizes on one axis taken to be equal, as of tokens and their mask."""
    first: dict[int, Any] = {}

    def shared(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sizes = enumerate(array.shape)
        return array.update(shape=[first.setdefault(i, n) if str(n).startswith(_UNKNOWN) else n for i, n in sizes])

    return jax.tree.map(shared, outputs)


def concrete_function(function: Callable[..., Any], inputs: Any) -> tuple[Any, Any]:
    """`function` traced from flat tensors to flat tensors, and the structure of its result."""
    tf, structures = tensorflow(), []

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def nested(tensors: Any) -> Any:
        return signature.structure(inputs).unflatten(tensors)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def flattened(result: Any) -> Any:
        tensors, structure = jax.tree.flatten(result)
        structures.append(structure)
        if any(isinstance(each, tf.RaggedTensor | tf.SparseTensor) for each in tensors):
            raise TypeError("it returns a ragged or sparse tensor. Make that dense, for example with to_tensor()")
        return [tf.convert_to_tensor(each) for each in tensors]

    def flat(*tensors: Any) -> Any:
        return flattened(function(*nested(tensors)))

    return tf.function(flat).get_concrete_function(*map(tensor_spec, jax.tree.leaves(inputs))), structures[-1]


def tensor_spec(array: jax.ShapeDtypeStruct, name: str | None = None) -> Any:
    tf = tensorflow()
    shape = [None if jax.export.is_symbolic_dim(size) else size for size in array.shape]
    return tf.TensorSpec(shape, tf.as_dtype(array.dtype), name)


def as_tensor(value: Any, array: jax.ShapeDtypeStruct) -> Any:
    spec = tensor_spec(array)
    return tensorflow().convert_to_tensor(np.asarray(value) if isinstance(value, jax.Array) else value, spec.dtype)
