"""What a conversion has to tell the user, and what it must confirm in the data before it writes."""

import re
from dataclasses import dataclass, field

from tensorferry.tensor import Tensor


@dataclass
class Report:
    left_out: dict[str, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    checks: list[Tensor] = field(default_factory=list)
    """Tensors that raise when they are read, if something assumed of the data is false."""

    def leave_out(self, name: str) -> None:
        """Layer numbers become `*`, which keeps the list short."""
        self.left_out[re.sub(r"(?<=[._/])\d+(?=[./]|$)", "*", name)] = None
