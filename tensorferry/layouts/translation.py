"""What a conversion is asked to do, and the lazy checkpoint that it gives."""

from dataclasses import dataclass, field

from tensorferry.checkpoint import Checkpoint
from tensorferry.dtypes import DType
from tensorferry.layouts.base import Base
from tensorferry.layouts.report import Report
from tensorferry.layouts.table import Table

TARGETS = ("huggingface", "maxtext", "maxtext-unscanned", "tunix", "peft")


@dataclass(frozen=True)
class Options:
    to: str | None = None
    dtype: DType | None = None
    base: Base | None = None
    source_family: str | None = None
    """What the source's own config says that it is, which a `base` from elsewhere may contradict."""
    table: Table | None = None
    vocab_size: int | None = None
    adapter: Checkpoint | None = None
    lora_alpha: float | None = None


@dataclass(frozen=True)
class Translation:
    checkpoint: Checkpoint
    inner: tuple[int, str] | None = None
    """The step and item under the destination at which its consumer looks."""
    plain_file: str | None = None
    """For a folder with no Orbax index, the name of its data file."""
    report: Report = field(default_factory=Report)
