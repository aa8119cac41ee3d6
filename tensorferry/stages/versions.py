"""TF Serving's layout: a folder of numbered SavedModels, each of which appears whole or not at all.

The server takes the highest number without checking that it is complete, and ignores any other name. So a version is
built under a hidden name, and renamed. For a bucket it is built in scratch space, and its graph is published last.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xxhash import xxh3_128

from tensorferry import documents
from tensorferry.errors import CorruptCheckpointError, DestinationError, UsageError
from tensorferry.readers import locate
from tensorferry.report import record
from tensorferry.serializer.scratch import choose_folder
from tensorferry.serving.description import GRAPH
from tensorferry.stages.copy import copy_files
from tensorferry.stages.occupancy import is_occupied, is_step
from tensorferry.storage import local
from tensorferry.storage.commit import recovered, transaction
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, create_files, files_under, inside, open_files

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
    scratch: Path | None,
    build: Callable[[Path], None],
    check: Callable[[Path], None],
) -> tuple[AnyPath, bool]:
    """The version's folder, and whether it was written. It is not if it already holds `recipe`'s result, undamaged.

    With no `version`, that is asked of the highest, and otherwise the next number is written.
    """
    if version is not None and not 0 <= version < 2**63:
        raise UsageError(f"version must be a whole number, 0 or more, not {version}.")
    existing = _versions(base := recovered(base))
    number = max(existing, default=0) if version is None else version
    if number in existing and _receipt_of(existing[number]).get("recipe") == recipe:
        with _on_disk(existing[number], scratch, size_bytes) as found:
            if _is_undamaged(found):
                check(found)
                return existing[number], False
    number += version is None
    folder = existing.get(number, base / str(number))

    def fill(empty: Path) -> None:
        local.require_space(empty, size_bytes, "the SavedModel")
        build(empty)
        create_files(empty, {_RECEIPT: documents.pretty({"recipe": recipe, "xxh3_128": _checksums(empty)})})
        record.phase("Validate")
        check(empty)
        record.phase("Commit")

    if isinstance(folder, GcsPath):
        with transaction(base) as current, _scratch_folder(scratch, base, size_bytes) as built:
            target = current.destination / folder.name
            _require_replaceable(target, overwrite=overwrite and version is not None)
            fill(built)
            # Staged beside the versions, since the server would take a folder that holds only the staging for one.
            copy_files(open_files(built), current.begin(target, None) / folder.name)
            current.commit()
        return folder, True
    is_new = not folder.parent.exists()
    try:
        with transaction(folder) as current:
            _require_replaceable(folder, overwrite=overwrite and version is not None)
            staging = current.begin(folder, None)
            assert isinstance(staging, Path)
            fill(staging)
            current.commit()
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if nothing was published
                folder.parent.rmdir()
    return folder, True


@contextmanager
def _scratch_folder(requested: Path | None, base: AnyPath, size_bytes: int) -> Iterator[Path]:
    """TensorFlow is kept to local files, since in a bucket it would act under an identity of its own."""
    parent = choose_folder(requested, base, size_bytes, 0)
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="tensorferry-", dir=parent) as folder:
        yield Path(folder)


@contextmanager
def _on_disk(folder: AnyPath, scratch: Path | None, size_bytes: int) -> Iterator[Path]:
    if isinstance(folder, Path):
        yield folder
        return
    with _scratch_folder(scratch, folder, size_bytes) as copy:
        copy_files(open_files(folder), copy)
        yield copy


def _versions(base: AnyPath) -> dict[int, AnyPath]:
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


def _require_replaceable(folder: AnyPath, *, overwrite: bool) -> None:
    if not is_occupied(folder):
        return
    if not (folder / GRAPH).is_file() or {child.name for child in folder.iterdir()} - _PARTS:
        raise DestinationError(f"{folder} already exists and is not just a SavedModel. Choose another version.")
    if not overwrite:
        raise DestinationError(f"{folder} already holds another export. Choose another version, or use overwrite.")


def _checksums(folder: Path, names: Iterable[str] = ()) -> dict[str, str]:
    def checksum(name: str) -> str:
        with inside(folder, name).open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()

    return {name: checksum(name) for name in names or sorted(files_under(folder))}


def _receipt_of(folder: AnyPath) -> dict[str, Any]:
    with suppress(OSError, CorruptCheckpointError):
        return documents.decode((folder / _RECEIPT).read_bytes(), dict[str, Any], _RECEIPT)
    return {}


def _is_undamaged(folder: Path) -> bool:
    recorded = _receipt_of(folder).get("xxh3_128", {})
    with suppress(OSError, CorruptCheckpointError):
        return recorded == _checksums(folder, recorded)
    return False
