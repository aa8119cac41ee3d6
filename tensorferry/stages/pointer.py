"""`latest.json`: the small file that tells a root's consumers which step to load.

It is replaced atomically, under a lock that pruning takes too, so that it never names a step that is being removed.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec

from tensorferry import documents
from tensorferry.errors import DestinationError, RequestError, SourceNotFoundError, storage_errors
from tensorferry.readers import series
from tensorferry.stages import arrivals
from tensorferry.stages.requests import PointerRequest
from tensorferry.storage import lock
from tensorferry.storage.paths import AnyPath, afresh, destination_path, is_within, relative_name, replace_file
from tensorferry.types import Progress, Result

NAME = "latest.json"

_REMEMBERED = 100


class Pointer(msgspec.Struct, frozen=True, omit_defaults=True):
    step: int
    uri: str = ""
    published_at: str = ""
    origin: dict[str, Any] | None = None
    """The trainer's checkpoint: its `uri`, `step` and `finished_at`."""
    export: str | None = None
    previous: list[int] = []
    """The steps that it named before, the latest first."""


def read(path: AnyPath) -> Pointer | None:
    """As it is now. One that cannot be understood raises, since to go on might undo or delete what it names."""
    if not (path := afresh(path)).is_file():
        return None
    return documents.decode_edited(path.read_bytes(), Pointer, path, DestinationError)


def step_folder(root: AnyPath, path: AnyPath) -> AnyPath | None:
    """The child of `root` that is or holds `path`."""
    return root / relative_name(path, root).partition("/")[0] if path != root and is_within(path, root) else None


def run(request: PointerRequest, progress: Progress | None = None) -> Result:
    """The result is what the pointer says afterwards, and whether it `moved`."""
    with storage_errors():
        root, target = destination_path(request.destination), destination_path(request.source)
        folder = step_folder(root, target)
        if folder is None or (number := series.step_number(folder)) is None:
            raise RequestError(f"{target} is not in a step of {root}, such as {root}/100, so it cannot be its latest.")
        if not root.is_dir():
            raise SourceNotFoundError(f"{root} does not exist.")
        path, notes = root / NAME, []
        with lock.holding(path):
            old = read(path)
            if old and old.step > number and not request.rollback:
                new, notes = old, [f"{path} stays at the later step {old.step}. Use rollback to move it back."]
            else:
                arrivals.require_whole(afresh(target))
                previous = [step for step in [old.step, *old.previous] if step != number] if old else []
                now = datetime.now(UTC).isoformat()
                new = Pointer(number, str(target), now, request.origin, request.export, previous[:_REMEMBERED])
                if old and new == msgspec.structs.replace(old, published_at=now):
                    new = old
                else:
                    replace_file(path, documents.pretty(msgspec.to_builtins(new)))
    return msgspec.to_builtins(new) | {"pointer": str(path), "moved": new is not old, "notes": notes}
