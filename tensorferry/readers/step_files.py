"""What a step holds beside the item that is read: JSON items, assets, and items of other arrays."""

from dataclasses import dataclass, field
from pathlib import Path

from tensorferry.readers import locate
from tensorferry.serializer.manifest import COMMIT_MARKER
from tensorferry.serializer.orbax_index import STEP_METADATA
from tensorferry.storage.paths import AnyPath, File, files_under, is_within, open_file, relative_name

MARKERS = (COMMIT_MARKER, STEP_METADATA, "orbax.checkpoint")

_RELEASED = ("assets", "tokenizer.model")  # beside the weights in releases of openpi and Gemma, which have no step
_JSON_ITEM_FILE = "metadata"
_ARRAY_FILES = (".zarray", "zarr.json", ".ocdbt")


@dataclass
class Beside:
    files: dict[str, dict[str, File]] = field(default_factory=dict)
    """For each item or file that holds no tensors, its files by their paths in the step."""
    others: list[str] = field(default_factory=list)
    """The names of everything else."""


def beside(item: AnyPath) -> Beside:
    """A folder that merely holds one checkpoint may be anybody's, so only well-known things are taken from it."""
    step, found = item.parent, Beside()
    children = {child.name: child for child in step.iterdir()}
    is_step = STEP_METADATA in children or step.name.isdigit()
    for name, child in sorted(children.items()):
        if name == item.name or name in MARKERS or name.startswith("."):
            continue
        is_wanted = is_step or name in _RELEASED or is_json_item(child)
        if is_wanted and (paths := _plain_files(child)) is not None and stay_inside(paths, step):
            if paths:
                found.files[name] = {relative_name(path, step): open_file(path) for path in paths}
        else:
            found.others.append(name)
    return found


def is_json_item(folder: AnyPath) -> bool:
    return (folder / _JSON_ITEM_FILE).is_file()


def _plain_files(entry: AnyPath) -> list[AnyPath] | None:
    """None for an item of arrays, or an unfinished one."""
    if entry.is_file():
        return [entry]
    if locate.format_of(entry) or not locate.is_finished(entry):
        return None
    paths = [path for path in files_under(entry).values() if path.name != COMMIT_MARKER]
    return None if any(path.name.endswith(_ARRAY_FILES) for path in paths) else sorted(paths, key=str)


def stay_inside(paths: list[AnyPath], step: AnyPath) -> bool:
    """A link must not bring another file of this machine into the result. The Hub cache links to its own blobs."""
    if not isinstance(step, Path):  # objects are never links
        return True
    real = step.resolve()
    home = next((folder for folder in real.parents if folder.name.startswith("models--")), real)
    return all(is_within(path.resolve(), home) for path in paths)
