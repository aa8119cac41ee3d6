"""Users' code, as a zip file that travels with a request."""

import ast
import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorferry.errors import RequestError
from tensorferry.types import PathLike
from tensorferry.units import format_size

MAX_BYTES = 600_000  # a Kubernetes Secret holds 1 MiB, and the order has this in base64
_MAX_UNPACKED_BYTES = 20 * MAX_BYTES
_FUNCTION_FIELDS = ("function", "preprocessors", "postprocessors", "examples")


def pack(paths: Sequence[PathLike]) -> bytes | None:
    """A file or a package is imported by its name. Of any other folder, the contents are."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    return _zip((p, p if p.is_dir() and not (p / "__init__.py").exists() else p.parent) for p in whole)


def pack_needed(fields: dict[str, Any], folders: Sequence[str]) -> bytes | None:
    """The modules and packages in `folders` that a request's functions are in, and those there that they import."""
    wanted, seen, found = [re.split(r"[.:]", path.strip())[0] for path in _import_paths(fields)], {"tensorferry"}, []
    for name in wanted:
        if name in seen or not name.isidentifier():
            continue
        seen.add(name)
        for path in (Path(folder, entry) for folder in folders for entry in (name, f"{name}.py")):
            if sources := [file for file in _files(path) if file.suffix == ".py" and file.exists()]:
                found.append((path, path.parent))
                wanted += [imported for source in sources for imported in _imports(source)]
                break
    return _zip(found)


def _import_paths(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        yield from (path for each in value for path in _import_paths(each))
    elif isinstance(value, dict):
        signatures = value.get("signatures")
        yield from _import_paths([value.get(name) for name in _FUNCTION_FIELDS])
        yield from _import_paths(list(signatures.values()) if isinstance(signatures, dict) else signatures)


def _imports(source: Path) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(source.read_bytes()))
    except (SyntaxError, ValueError, OSError):  # the pool's Python will say so, if it needs the file
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names) if not name.startswith(".")))


def _zip(paths_and_roots: Iterable[tuple[Path, Path]]) -> bytes | None:
    buffer, unpacked_bytes, packed = io.BytesIO(), 0, dict[str, Path]()
    entries = ((str(file.relative_to(root)), file) for path, root in paths_and_roots for file in _files(path))
    try:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, file in entries:
                if name in packed:
                    if packed[name] != file:
                        raise RequestError(f"code has {name} twice: {packed[name]} and {file}.")
                    continue
                packed[name] = file
                unpacked_bytes += file.stat().st_size
                if unpacked_bytes <= _MAX_UNPACKED_BYTES:
                    archive.writestr(name, file.read_bytes())
                if unpacked_bytes > _MAX_UNPACKED_BYTES or buffer.tell() > MAX_BYTES:
                    raise RequestError(
                        f"The code to ship passes {format_size(MAX_BYTES)}, compressed, at {file}. "
                        "Name less of it in `code`, or install it on the pool and pass code=[]."
                    )
    except OSError as error:
        raise RequestError(f"Cannot ship the code at {error.filename}: {error.strerror}.") from None
    return buffer.getvalue() if packed else None
