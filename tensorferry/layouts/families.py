"""Choose the table for a layout and a model family, or take the user's."""

from typing import Any

import msgspec

from tensorferry import documents
from tensorferry.errors import MappingError, RequestError
from tensorferry.layouts import maxtext, tunix
from tensorferry.layouts.table import Table
from tensorferry.storage.local import local_path

TABLES = {"maxtext": maxtext.TABLES, "tunix": tunix.TABLES}


def read_table(mapping: str | dict[str, Any]) -> Table:
    """A user's table, given as a JSON file or as its content."""
    if isinstance(mapping, dict):
        return documents.decode_edited(msgspec.json.encode(mapping), Table, "The mapping", RequestError)
    path = local_path(mapping)
    if not path.is_file():
        raise RequestError(f"The mapping {path} is not a file.")
    return documents.decode_edited(path.read_bytes(), Table, path, RequestError)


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
