"""The inputs on which an export is checked: the user's, or seeded ones that fit the signature."""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tensorferry.casting import change_dtype
from tensorferry.dtypes import FLOATING, NDArray
from tensorferry.errors import RequestError, TensorferryError
from tensorferry.serving import signature
from tensorferry.serving.chain import Chain

_WORDS = ("the", "a", "good", "bad", "is", "not", "very", "Hello", "café", "42")
_OPERATIONS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": operator.pow,
    "USub": operator.neg,
    "UAdd": operator.pos,
    "GtE": operator.ge,
    "LtE": operator.le,
    "Eq": operator.eq,
    "mod": operator.mod,
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
}


def of(chain: Chain) -> list[tuple[Any, ...]]:
    """Each example is the arguments of one call, as NumPy arrays."""
    given = chain.definition.examples
    if given is None:
        return list(_generated(chain))
    if not isinstance(given, list | tuple) or not given:
        raise RequestError("examples must be a list of one or more calls, each a list with a value for each input.")
    return [_checked(example, number, chain) for number, example in enumerate(given, 1)]


def _checked(example: Any, number: int, chain: Chain) -> tuple[Any, ...]:
    arrays, structure = jax.tree.leaves(chain.inputs), signature.structure(chain.inputs)
    readings = [tuple(example)] if isinstance(example, list | tuple) else []
    readings += [(example,)] * (len(chain.inputs) == 1)  # the only input needs no list around it
    problems = []
    for reading in readings:
        try:
            call = structure.unflatten(map(_array, structure.flatten_up_to(reading), arrays))
        except (ValueError, TypeError, TensorferryError) as error:
            problems.append(str(error))
            continue
        if not signature.fits(call, chain.inputs):
            problems.append(f"it is {signature.describe(list(call))}")
        elif broken := _broken_rule(call, chain):
            problems.append(broken)
        else:
            return call
    wanted = signature.describe(list(chain.inputs))
    raise RequestError(
        f"Example {number} of {chain.definition.name} does not fit the inputs {wanted}: "
        f"{' or '.join(problems) or 'it must be a list with a value for each'}"
    )


def _broken_rule(call: tuple[Any, ...], chain: Chain) -> str | None:
    """A rule on sizes that the call breaks, among those whose sizes are dimensions themselves."""
    pairs = zip(jax.tree.leaves(chain.inputs), jax.tree.leaves(call), strict=True)
    found = {str(size): n for array, values in pairs for size, n in zip(array.shape, values.shape, strict=True)}
    sizes = {name: size for name, size in found.items() if signature.NAME.fullmatch(name)}
    for rule in (*(f"{text} == {size}" for text, size in found.items()), *chain.definition.constraints):
        if set(signature.NAME.findall(rule)) <= sizes.keys() and not _evaluate(rule, sizes):
            return f"its sizes are {sizes}, which breaks {rule!r}"
    return None


def _array(value: Any, array: jax.ShapeDtypeStruct) -> NDArray:
    if array.dtype != signature.STRING:
        values = np.asarray(value)
        if values.dtype.kind in "OSU":
            raise TypeError("it has text, or rows of several lengths, where numbers belong")
        return values.astype(array.dtype) if array.dtype in FLOATING else change_dtype(values, array.dtype, "example")
    texts = np.asarray(value, object)
    if not all(isinstance(text, str | bytes) for text in texts.flat):
        raise TypeError("it has something else where strings belong")
    return texts


def _generated(chain: Chain) -> Iterator[tuple[Any, ...]]:
    """Two calls. Their sizes differ from each other's where they can, so that nothing is right by coincidence."""
    random, names = np.random.default_rng(0), signature.names(chain.inputs)
    constraints = signature.constraints_on(chain.inputs, chain.definition.constraints)
    bound = 2 if chain.definition.tensorflow_processors else 16  # TensorFlow refuses an index that is out of range

    def values(array: jax.ShapeDtypeStruct, sizes: dict[str, int]) -> NDArray:
        shape = [_evaluate(str(size), sizes) for size in array.shape]
        if array.dtype == signature.STRING:
            texts = [" ".join(random.choice(_WORDS, random.integers(2, 8))) for _ in np.ndindex(*shape)]
            return np.array(texts, object).reshape(shape)
        if array.dtype in FLOATING or array.dtype.kind == "c":
            return np.asarray(random.random(shape, np.float32)).astype(array.dtype)
        return np.asarray(random.integers(2 if array.dtype == bool else bound, size=shape)).astype(array.dtype)

    for preferred in (itertools.count(2), itertools.count(1, 4)):
        sizes = _sizes(dict(zip(names, preferred, strict=False)), constraints)
        yield jax.tree.map(lambda array, sizes=sizes: values(array, sizes), chain.inputs)


def _sizes(preferred: dict[str, int], constraints: Sequence[str]) -> dict[str, int]:
    """Sizes that meet the constraints, from among the preferred ones and those near a number in a constraint."""

    bounds = {int(number) for constraint in constraints for number in re.findall(r"\b\d+\b", constraint)}
    numbers = {1, *bounds, *preferred.values()}

    def completions(sizes: dict[str, int]) -> Iterator[dict[str, int]]:
        decided = (each for each in constraints if set(signature.NAME.findall(each)) <= sizes.keys())
        if not all(_evaluate(constraint, sizes) for constraint in decided):
            return
        if (name := next((name for name in preferred if name not in sizes), None)) is None:
            yield sizes
            return
        is_bound = any(name in signature.NAME.findall(each) for each in constraints)
        near = {size for n in {*numbers, *sizes.values()} for m in numbers for size in (n * m, n + m) if size}
        for size in dict.fromkeys([preferred[name], *sorted(near if is_bound else ())]):
            yield from completions(sizes | {name: size})

    for sizes in completions({}):
        return sizes
    raise RequestError(f"No sizes were found that meet {list(constraints)}. Give `examples`.")


def _evaluate(text: str, sizes: dict[str, int]) -> int:
    """A dimension or a constraint that JAX has already parsed. It has no public way to evaluate one."""

    def value(node: Any) -> int:
        match node:
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                return _OPERATIONS[type(operation).__name__](value(left), value(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATIONS[type(sign).__name__](value(operand))
            case ast.Call(ast.Name(name), operands):
                return _OPERATIONS[name](*map(value, operands))
        return node.value

    numeric = signature.NAME.sub(lambda name: str(sizes[name[0]]), text).replace("^", "**")
    return value(ast.parse(numeric.strip(), mode="eval").body)
