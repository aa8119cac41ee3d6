"""A function of a DAG's file as a module of its own, since a pool has no Airflow with which to import that file.

The module has the function's source, and what it uses of the file: imports, constants, functions and classes. It is
source rather than a pickle, because the pool's Python and libraries may be other versions.
"""

import ast
import inspect
import pkgutil
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tensorferry.errors import RequestError


def module_for(function: Callable[..., Any]) -> str:
    module = _Module(function.__module__)
    definition = _definition(function)
    ours = [index for index, each in enumerate(definition.decorator_list) if "save_checkpoint" in ast.unparse(each)]
    del definition.decorator_list[: max(ours, default=-1) + 1]
    module.define(function, definition)
    return "\n\n".join(["from __future__ import annotations", *module.statements]) + "\n"


class _Module:
    def __init__(self, home: str) -> None:
        self.statements: list[str] = []
        self._home, self._values = home, dict[str, Any]()

    def define(self, value: Any, definition: ast.FunctionDef | ast.ClassDef) -> None:
        """After what it uses, which its decorators and defaults need at once."""
        self._values[definition.name] = value
        source, scope = ast.unparse(definition), _scope(value)
        table = symtable.symtable(f"from __future__ import annotations\n{source}", "<task>", "exec")
        for name in dict.fromkeys(_globals_used(table)):
            if name in scope and name != definition.name:
                self._bind(name, scope[name], definition.name)
        for node in ast.walk(definition):  # `import orbax.checkpoint` binds only `orbax`
            if isinstance(node, ast.Attribute) and (dotted := ast.unparse(node)) in sys.modules:
                top = dotted.partition(".")[0]
                if self._values.get(top) is sys.modules.get(top) and f"import {dotted}" not in self.statements:
                    self.statements.append(f"import {dotted}")
        self.statements.append(source)

    def _bind(self, name: str, value: Any, user: str) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise RequestError(f"{name!r} means two things in the code that {user} uses. Rename one.")
            return
        self._values[name] = value
        module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if inspect.ismodule(value):
            self.statements.append(f"import {own_name} as {name}")
        elif _is_literal(value):
            self.statements.append(f"{name} = {value!r}")
        elif module != self._home and _is_importable(value, f"{module}:{own_name}"):
            self.statements.append(f"from {module} import {own_name} as {name}")
        elif module == self._home and own_name == name and (definition := _own_definition(value)):
            self.define(value, definition)
        else:
            raise RequestError(
                f"{user} uses {name!r}, a {type(value).__qualname__} of the DAG's file, which cannot be sent to the "
                "pool. Make it inside the function, or pass it as an argument."
            )


def _definition(value: Any) -> ast.FunctionDef | ast.ClassDef:
    with suppress(OSError, TypeError, SyntaxError):
        source = inspect.getsource(value)
        [node] = _inside(source) if source[0].isspace() else ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return node
    raise RequestError(f"The source of {value!r} cannot be found. Write it with `def`, in a file.")


def _inside(indented: str) -> list[ast.stmt]:
    """To take the indentation away would change a string of several lines."""
    [block] = ast.parse(f"if True:\n{indented}").body
    assert isinstance(block, ast.If)
    return block.body


def _own_definition(value: Any) -> ast.FunctionDef | ast.ClassDef | None:
    """None after `f = jax.grad(f)`, since the source would give `f` without its wrapper."""
    definition = _definition(value)
    return None if hasattr(value, "__wrapped__") and not definition.decorator_list else definition


def _scope(value: Any) -> dict[str, Any]:
    if inspect.isclass(value):
        return vars(sys.modules[value.__module__])
    function = inspect.unwrap(value)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__globals__ | {name: cell.cell_contents for name, cell in cells}


def _globals_used(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    for child in table.get_children():
        yield from _globals_used(child)


def _is_literal(value: Any) -> bool:
    with suppress(ValueError, SyntaxError, TypeError):
        found = ast.literal_eval(repr(value))
        return type(found) is type(value) and found == value
    return False


def _is_importable(value: Any, path: str) -> bool:
    with suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(path) is value
    return False
