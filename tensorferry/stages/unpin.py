"""Delete the copy of a step that a pipeline put aside. Only a folder that was named for that purpose is deleted."""

import re

from tensorferry.errors import RequestError, storage_errors
from tensorferry.stages import delete
from tensorferry.stages.requests import UnpinRequest
from tensorferry.storage.paths import afresh, source_path
from tensorferry.types import Progress, Result


def run(request: UnpinRequest, progress: Progress | None = None) -> Result:
    with storage_errors():
        copy = source_path(request.source)
        if not re.fullmatch(r"pinned-[0-9a-f]{12}/[0-9]+", f"{copy.parent.name}/{copy.name}"):
            raise RequestError(f"{copy} is not a copy that checkpoint_pipeline made, so it is not deleted.")
        if is_there := (folder := afresh(copy.parent)).exists():
            delete.remove(folder)
    return {"uri": str(copy), "step": int(copy.name), "deleted": is_there}
