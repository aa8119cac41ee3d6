"""Choose the table for a layout and a model family, or take the user's."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from tensorferry import documents
from tensorferry.errors import MappingError, RequestError, listing
from tensorferry.layouts import maxtext, tunix
from tensorferry.layouts.table import Table
from tensorferry.storage.paths import read_metadata, source_path

TABLES = {"maxtext": maxtext.TABLES, "tunix": tunix.TABLES}


def read_table(mapping: str | dict[str, Any]) -> Table:
    """A user's table, given as a JSON file or as its content."""
    if isinstance(mapping, dict):
        return documents.decode_edited(msgspec.json.encode(mapping), Table, "The mapping", RequestError)
    path = source_path(mapping)
    if not path.is_file():
        raise RequestError(f"The mapping {path} is not a file.")
    return documents.decode_edited(read_metadata(path), Table, path, RequestError)


def table_for(layout: str, family: str, custom: Table | None) -> Table:
    if custom is not None and custom.extends is None:
        return custom
    family = custom.extends if custom and custom.extends else family
    known = TABLES.get(layout, {})
    if family not in known:
        raise MappingError(
            f"There is no {layout} table for the model family {family!r}. The known families are: "
            f"{', '.join(known) or 'none'}. To add one, pass a table of your own as --mapping: see docs/conversion.md."
        )
    if custom is None:
        return known[family]
    replaced = {rule.huggingface for rule in custom.rules}
    inherited = [rule for rule in known[family].rules if rule.huggingface not in replaced]
    return msgspec.structs.replace(known[family], rules=(*inherited, *custom.rules), sizes=custom.sizes)


def require_known_names(layout: str, names: Iterable[str]) -> None:
    """With no config to say what a model is, its tensors must at least be those of one known family."""
    found = {re.sub(r"(?<=layers_)\d+", "0", name) for name in names}
    unknown = []
    for table in TABLES[layout].values():
        known = {rule.name.format(layer=0, block=0, phase=phase) for rule in table.rules for phase in table.cycle}
        unknown.append(sorted(found - known))
    if fewest := min(unknown, key=len):
        raise MappingError(f"No rule covers {listing(fewest)}. The known families are: {', '.join(TABLES[layout])}.")
