"""One process's place among several that run a stage together."""

import msgspec


class Hosts(msgspec.Struct, frozen=True):
    index: int
    count: int
    coordinator: str
    """`host:port`, at which process 0 listens."""
    token: str
    """A secret that the processes of one run share."""

    def __repr__(self) -> str:
        return f"host {self.index} of {self.count}"
