"""From an accelerator's type and topology to GKE's node selectors and limits."""

import math
import re
from dataclasses import dataclass, field

from tensorferry.errors import RequestError
from tensorferry.hooks.pool_settings import PoolSettings

_TPU_LABELS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5litepod": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "trillium": "tpu-v6e-slice",
    "v7x": "tpu7x",
}
_CHIPS_PER_HOST = 4
_HAVE_EIGHT_CHIP_HOSTS = ("tpu-v5-lite-podslice", "tpu-v5-lite-device", "tpu-v6e-slice")


@dataclass(frozen=True)
class Machines:
    host_count: int = 1
    selectors: dict[str, str] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)
    is_slice: bool = False
    """Its accelerators start only if every host takes part."""


def machines_of(settings: PoolSettings) -> Machines:
    name = _TPU_LABELS.get(re.sub(r"^tpu[- ]?", "", settings.accelerator), settings.accelerator)
    if name.startswith("tpu"):
        return _tpu_slice(name, settings)
    if settings.topology:
        raise RequestError(f"topology applies only to a TPU, and accelerator is {name!r}.")
    if not name:
        return Machines(settings.processes or 1)
    if name != "gpu" and not name.startswith("nvidia-"):
        raise RequestError(
            f"accelerator must be one of {', '.join(_TPU_LABELS)}, gpu, or GKE's label such as nvidia-l4 or "
            f"tpu-v6e-slice, not {name!r}. A TPU's size goes in topology."
        )
    selectors = {} if name == "gpu" else {"cloud.google.com/gke-accelerator": name}
    return Machines(settings.processes or 1, selectors, {"nvidia.com/gpu": str(settings.accelerators_per_host or 1)})


def _tpu_slice(label: str, settings: PoolSettings) -> Machines:
    topology = settings.topology.replace(" ", "").replace("\N{MULTIPLICATION SIGN}", "x")
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", topology):
        raise RequestError(f"A TPU needs a topology such as 4x4 or 2x2x2, not {settings.topology!r}.")
    chips = math.prod(map(int, topology.split("x")))
    usual = chips if chips == 8 and label in _HAVE_EIGHT_CHIP_HOSTS else min(chips, _CHIPS_PER_HOST)
    per_host = settings.accelerators_per_host or (chips // settings.processes if settings.processes else usual)
    host_count = chips // max(per_host, 1)
    if host_count * per_host != chips or settings.processes not in (0, host_count):
        raise RequestError(
            f"The {chips} chips of {topology} do not fit the pool's processes and accelerators_per_host."
        )
    selectors = {"cloud.google.com/gke-tpu-accelerator": label, "cloud.google.com/gke-tpu-topology": topology}
    return Machines(host_count, selectors, {"google.com/tpu": str(per_host)}, is_slice=host_count > 1)
