"""Users' code, as a zip file that travels with a request."""

import io
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorferry.errors import RequestError
from tensorferry.types import PathLike
from tensorferry.units import format_size

MAX_BYTES = 600_000  # a Kubernetes Secret holds 1 MiB, and the order has this in base64
_MAX_UNPACKED_BYTES = 20 * MAX_BYTES


def pack(paths: Sequence[PathLike], *, by_name: bool = False) -> bytes | None:
    """A file or a package is imported by its name. Of any other folder the contents are, unless `by_name`."""
    if not paths:
        return None
    buffer, unpacked_bytes, packed = io.BytesIO(), 0, dict[str, Path]()
    try:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, file in (entry for path in paths for entry in _entries(Path(os.path.abspath(path)), by_name)):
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
    return buffer.getvalue()


def home_of(function: str, folders: Sequence[str]) -> list[Path]:
    """The top-level module or package of an import path, if it lies in one of `folders`."""
    top = re.split(r"[.:]", function.strip())[0]
    candidates = (Path(folder, name) for folder in folders for name in (top, f"{top}.py"))
    return [path for path in candidates if path.exists()][:1] if top.isidentifier() else []


def _entries(path: Path, by_name: bool) -> Iterator[tuple[str, Path]]:
    if not path.is_dir():
        yield path.name, path
        return
    is_package = by_name or (path / "__init__.py").exists()
    for folder, subfolders, files in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        for file in (Path(folder, name) for name in sorted(files) if not name.startswith(".")):
            if file.is_file():
                yield str(file.relative_to(path.parent if is_package else path)), file
