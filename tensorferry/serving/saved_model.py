"""A signature as a SavedModel holds it: TensorFlow's links as they are, and JAX's through jax2tf."""

import importlib
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax

from tensorferry.checkpoint import TreePath
from tensorferry.errors import RequestError
from tensorferry.serving import signature, stablehlo, tf_state
from tensorferry.serving.chain import Chain, Link, with_paths
from tensorferry.serving.description import Interface
from tensorferry.serving.extra import tensorflow
from tensorferry.serving.tf_processor import concrete_function, tensor_spec
from tensorferry.serving.weights import Weights


class Program:
    """One signature, lowered and checked without the weights. TensorFlow's signatures take and return flat dicts."""

    def __init__(self, chain: Chain, weights: Weights, platforms: Sequence[str]) -> None:
        self.chain = chain
        self.lowered: list[jax.export.Exported] = []
        self.saved: list[Any] = []
        """The processors' tables, assets and variables."""
        self.content: list[bytes] = []
        """Differs if what the signature computes from the weights may."""
        self._steps = [self._step(link, weights, platforms) for link in chain.segments]
        self.interface = Interface(
            chain.definition.function_name,
            signature.describe(self.named_inputs(chain.inputs)),
            signature.describe(named_outputs(chain.segments[-1].outputs)),
        )
        if not self.interface.outputs:
            raise RequestError(f"{chain.segments[-1].name} returns no array, and a SavedModel's signature needs one.")

    def named_inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """An input is named after its key if it is in a dict, and otherwise after the first function's parameter."""
        parameters = dict(enumerate(self.chain.segments[0].parameters))
        pairs = [
            (path if isinstance(value, dict) else (parameters.get(position, f"input_{position}"), *path), leaf)
            for position, value in enumerate(inputs)
            for path, leaf in with_paths(jax.tree.map(lambda leaf: leaf, value))  # in JAX's order
        ]
        named = _flat(pairs, _parameter_name)
        _flat(pairs, lambda name: _parameter_name(name).lower())  # as TensorFlow names its placeholders
        return named

    def concrete(self, variables: list[Any]) -> Any:
        def serve(*tensors: Any) -> dict[str, Any]:
            value = signature.structure(self.chain.inputs).unflatten(tensors)
            for step in self._steps:
                value = step(variables, *signature.arguments(value))
            return named_outputs(value)

        specs = [tensor_spec(array, name) for name, array in self.named_inputs(self.chain.inputs).items()]
        return tensorflow().function(serve, autograph=False).get_concrete_function(*specs)

    def _step(self, link: Link, weights: Weights, platforms: Sequence[str]) -> Callable[..., Any]:
        if link.is_tensorflow:
            concrete, _ = concrete_function(partial(link.function, ()), link.inputs)
            self.saved += (owners := tf_state.owners(concrete, link.name))
            self.content += tf_state.content(concrete, owners)
            return link.function
        constraints = signature.constraints_on(link.inputs, self.chain.definition.constraints)
        exported = stablehlo.lower(link, weights, platforms, self.chain.definition.constraints, jax.tree.leaves)
        _require_support(exported)
        self.content.append(exported.mlir_module_serialized)
        self.lowered.append(exported)
        return partial(_call, link, exported, constraints)


def _call(link: Link, exported: jax.export.Exported, constraints: list[str], variables: list[Any], *inputs: Any) -> Any:
    from jax.experimental import jax2tf

    arrays, structure = jax.tree.leaves(link.inputs), signature.structure(link.inputs)
    converted = jax2tf.convert(
        lambda weights, *flat: exported.call(tuple(weights), *structure.unflatten(flat)),
        polymorphic_shapes=[None, *(", ".join(map(str, array.shape)) for array in arrays)],
        polymorphic_constraints=constraints,
        native_serialization_platforms=exported.platforms,
        with_gradient=False,
    )
    tensors = [_narrowed(*pair, link.name) for pair in zip(jax.tree.leaves(inputs), arrays, strict=True)]
    weights = variables if link.has_model else []
    compiled = tensorflow().function(lambda *flat: converted(weights, *flat), jit_compile=True, autograph=False)
    return signature.structure(link.outputs).unflatten(compiled(*tensors))


def _narrowed(tensor: Any, array: jax.ShapeDtypeStruct, name: str) -> Any:
    """Lookup tables give 64-bit integers, which jax2tf would wrap if they do not fit."""
    tf, spec = tensorflow(), tensor_spec(array)
    narrow = tf.ensure_shape(tf.cast(tensor, spec.dtype), spec.shape)
    if tensor.dtype == spec.dtype or not spec.dtype.is_integer:
        return narrow
    fits = tf.reduce_all(tf.cast(narrow, tensor.dtype) == tensor)
    with tf.control_dependencies([tf.Assert(fits, [f"An input of {name} does not fit in {spec.dtype.name}."])]):
        return tf.identity(narrow)


def _require_support(exported: jax.export.Exported) -> None:
    tf = tensorflow()
    newest = importlib.import_module("tensorflow.compiler.tf2xla.python.xla").call_module_maximum_supported_version()
    if exported.calling_convention_version > newest:
        raise RequestError(
            f"JAX {jax.__version__} writes XlaCallModule version {exported.calling_convention_version}, and TensorFlow "
            f"{tf.__version__} reads up to {newest}. Upgrade TensorFlow."
        )


def named_outputs(outputs: Any) -> dict[str, Any]:
    """An output is named after its key or field, and otherwise `output_0` and so on."""
    pairs = with_paths(signature.arguments(outputs) if jax.tree_util.all_leaves([outputs]) else outputs)
    return _flat((path if path and isinstance(path[0], str) else ("output", *path), leaf) for path, leaf in pairs)


def _parameter_name(name: str) -> str:
    """TensorFlow makes a Python parameter of each input, and renames or refuses what cannot be one."""
    return name if name[:1].isalpha() and name != "self" and not keyword.iskeyword(name) else f"arg_{name}"


def _flat(pairs: Iterable[tuple[TreePath, Any]], adjust: Callable[[str], str] = str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, leaf in pairs:
        if hasattr(leaf, "shape"):
            name = adjust(re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII))
            if name in named:
                raise RequestError(f"Two tensors of a signature would both be named {name!r}. Rename one of them.")
            named[name] = leaf
    return named
