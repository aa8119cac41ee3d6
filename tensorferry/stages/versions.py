"""TF Serving's layout: a folder of numbered SavedModels, each of which appears whole or not at all.

The server takes the highest number without checking that it is complete, and ignores any other name. So a version is
built under a hidden name, and renamed.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from tensorferry import documents
from tensorferry.errors import DestinationError, RequestError, TensorferryError, UsageError
from tensorferry.readers import locate
from tensorferry.serving.description import GRAPH
from tensorferry.stages.occupancy import is_occupied, is_step
from tensorferry.storage import local
from tensorferry.storage.commit import transaction
from tensorferry.storage.paths import AnyPath, create_files, inside

EXTRAS = "assets.extra"
_RECEIPT = f"{EXTRAS}/receipt.json"
_PARTS = {GRAPH, EXTRAS, "assets", "variables", "fingerprint.pb", "keras_metadata.pb", "debug"}


def publish(
    base: AnyPath,
    version: int | None,
    *,
    recipe: str,
    size_bytes: int,
    overwrite: bool,
    build: Callable[[Path], None],
    check: Callable[[Path], None],
) -> tuple[Path, bool]:
    """The version's folder, and whether it was written. It is not if it already holds `recipe`'s result, undamaged.

    With no `version`, that is asked of the highest, and otherwise the next number is written.
    """
    if version is not None and not 0 <= version < 2**63:
        raise UsageError(f"version must be a whole number, 0 or more, not {version}.")
    if not isinstance(base, Path):
        raise RequestError(f"A SavedModel can be written only to a local or mounted folder, not to {base}.")
    existing = _versions(base)
    number = max(existing, default=0) if version is None else version
    if number in existing and _holds(existing[number], recipe):
        check(existing[number])
        return existing[number], False
    number += version is None
    folder, is_new = existing.get(number, base / str(number)), not base.exists()
    try:
        with transaction(folder) as current:
            if is_occupied(folder):
                _require_replaceable(folder, overwrite=overwrite and version is not None)
            staging = current.begin(folder, folder / GRAPH)
            assert isinstance(staging, Path)
            local.require_space(staging, size_bytes, "the SavedModel")
            build(staging)
            create_files(staging, {_RECEIPT: documents.pretty(_receipt(staging, recipe))})
            check(staging)
            current.commit()
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if nothing was published
                base.rmdir()
    return folder, True


def _versions(base: Path) -> dict[int, Path]:
    if not base.exists():
        return {}
    if not base.is_dir():
        raise DestinationError(f"{base} already exists and is a file. Versions need a folder: choose another path.")
    if (base / GRAPH).exists():
        raise DestinationError(f"{base} is itself a SavedModel. Name the folder above it, which holds the versions.")
    found = {int(child.name): child for child in base.iterdir() if child.name.isascii() and child.name.isdigit()}
    for folder in (base, *found.values()):
        if folder.is_dir() and not (folder / GRAPH).exists() and (locate.format_of(folder) or is_step(folder)):
            raise DestinationError(f"{folder} is a checkpoint, so {base} cannot hold versions. Choose another folder.")
    return found


def _require_replaceable(folder: Path, *, overwrite: bool) -> None:
    if not (folder / GRAPH).is_file() or {child.name for child in folder.iterdir()} - _PARTS:
        raise DestinationError(f"{folder} already exists and is not just a SavedModel. Choose another version.")
    if not overwrite:
        raise DestinationError(f"{folder} already holds another export. Choose another version, or use overwrite.")


def _receipt(folder: Path, recipe: str, names: list[str] | None = None) -> dict[str, Any]:
    def checksum(name: str) -> str:
        with inside(folder, name).open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()

    names = names or sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {"recipe": recipe, "xxh3_128": {name: checksum(name) for name in names}}


def _holds(folder: Path, recipe: str) -> bool:
    with suppress(OSError, TensorferryError):
        receipt = documents.decode((folder / _RECEIPT).read_bytes(), dict[str, Any], _RECEIPT)
        return receipt.get("recipe") == recipe and receipt == _receipt(
            folder, recipe, list(receipt.get("xxh3_128", ()))
        )
    return False
