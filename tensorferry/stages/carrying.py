"""Take a step's JSON items and assets along with its converted tensors."""

from dataclasses import replace

from tensorferry.checkpoint import Checkpoint
from tensorferry.layouts.base import CONFIG
from tensorferry.layouts.lora import PEFT_CONFIG
from tensorferry.layouts.translation import Translation
from tensorferry.readers import beside_item
from tensorferry.readers.side_files import is_huggingface_file
from tensorferry.stages.budget import room_for_side_files
from tensorferry.stages.occupancy import is_reserved
from tensorferry.units import format_size

CARRIED = "carried"
"""The key, in a checkpoint's provenance, of the files that came from a step. A later conversion takes them on."""

_ASIDE = "step_files/"  # for a name that means something else in the result


def carry(source: Checkpoint, translation: Translation, budget_bytes: int) -> tuple[Translation, list[str]]:
    """The translation with the files added, and their names. Whatever stays behind is reported."""
    report, own = translation.report, translation.checkpoint.side_files
    earlier = source.provenance.get(CARRIED)
    names = set(map(str, earlier)) if isinstance(earlier, list) else set()
    carried = {name: source.side_files[name] for name in sorted(names) if name in source.side_files}
    found = beside_item(source)
    if translation.plain_file:  # such a folder is made to be published, and a run's config can hold secrets
        for name in dict.fromkeys([*found.others, *found.files, *(path.partition("/")[0] for path in carried)]):
            report.leave_out(f"the step's {name}")
        return translation, []
    for name in found.others:
        report.leave_out(f"the step's {name}")
    sizes = {name: sum(file.size for file in files.values()) for name, files in found.files.items()}
    room_bytes = room_for_side_files(budget_bytes)
    for name in sorted(sizes, key=sizes.__getitem__):
        if (room_bytes := room_bytes - sizes[name]) >= 0:
            carried |= {path: file.read() for path, file in found.files[name].items()}
        else:
            report.leave_out(f"the step's {name}")
            report.notes.append(f"The step's {name} ({format_size(sizes[name])}) is carried only with more --memory.")

    taken = {name.partition("/")[0] for name in own if own[name] != carried.get(name)} - {_ASIDE[:-1]}

    def place(name: str) -> str:
        top = name.partition("/")[0]
        is_the_models = name in (CONFIG, PEFT_CONFIG) or (bool(taken) and is_huggingface_file(name))
        return _ASIDE + name if top in taken or is_the_models or is_reserved(top) else name

    placed = {place(name): data for name, data in carried.items()}
    if placed:
        report.notes.append(f"Carried along: {', '.join(sorted({name.partition('/')[0] for name in placed}))}.")
    checkpoint = replace(translation.checkpoint, side_files={**own, **placed})
    return replace(translation, checkpoint=checkpoint), sorted(placed)
