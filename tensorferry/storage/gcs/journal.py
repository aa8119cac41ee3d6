"""The staging folder of a write, and what a folder holds while its commit is being carried out.

A write to the checkpoint folder F builds under `F/.tensorferry-<write id>/`, starting with its journal. It keeps parts
of files there, and records of finished ones. The rest mirrors the destination, which is F or a folder above it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from tensorferry import documents
from tensorferry.storage.gcs.objects import AbsentError, Object

if TYPE_CHECKING:
    from tensorferry.storage.gcs.client import Bucket

JOURNAL, PARTS, FINISHED = ".journal", ".parts/", ".finished/"
PLAIN_COMMIT = ".tensorferry-commit"
"""The file whose writing commits a folder that has no manifest of ours."""
STAGING = re.compile(r"(?:^|(?<=/))\.tensorferry-([0-9a-f]{12})/")
_OWN_AFFAIRS = (JOURNAL, PARTS, FINISHED)


class Journal(msgspec.Struct):
    depth: int
    """How many folders the destination is above the checkpoint's."""
    commit_name: str
    """The file of the checkpoint whose writing is the commit."""
    commit_generation: int
    superseded: dict[str, int]
    """The generation of each object that the write replaces, by its name within the destination."""


@dataclass(frozen=True)
class Write:
    folder: str
    """The checkpoint's, ending in a slash."""
    write_id: str
    journal: Journal

    @property
    def staging(self) -> str:
        return staging_of(self.folder, self.write_id)

    @property
    def destination(self) -> str:
        parts = self.folder.split("/")[:-1]
        return "".join(f"{part}/" for part in parts[: max(len(parts) - self.journal.depth, 0)])

    @property
    def commit_file(self) -> str:
        return self.folder + self.journal.commit_name

    def staged(self, objects: Iterable[Object]) -> dict[str, Object]:
        """The files that wait to be published, by the names that they will have."""
        staging, destination = self.staging, self.destination
        ours = {each.name.removeprefix(staging): each for each in objects if each.name.startswith(staging)}
        return {destination + name: each for name, each in ours.items() if not name.startswith(_OWN_AFFAIRS)}

    def superseded(self, objects: Iterable[Object]) -> list[Object]:
        destination, listed = self.destination, self.journal.superseded
        return [each for each in objects if listed.get(each.name.removeprefix(destination)) == each.generation]


def staging_of(folder: str, write_id: str) -> str:
    return f"{folder}.tensorferry-{write_id}/"


def around(name: str) -> tuple[str, str]:
    """The staging folder that `name` is in, and the id of its write."""
    *_, match = STAGING.finditer(name)
    return name[: match.end()], match[1]


def beside(staging: str) -> str:
    """What the names of all staging folders for the same checkpoint start with."""
    return staging[: staging.rindex("-") + 1]


def is_journal(name: str) -> bool:
    return bool(STAGING.search(name)) and name == around(name)[0] + JOURNAL


def read(bucket: "Bucket", journal: Object) -> Write | None:
    """None if the write has ended since the journal was listed."""
    staging, write_id = around(journal.name)
    folder = staging.removesuffix(staging_of("", write_id))
    try:
        data = bucket.read_all(journal)
    except AbsentError:
        return None
    return Write(folder, write_id, documents.decode(data, Journal, bucket.uri(journal.name)))


def unsettled(objects: list[Object]) -> Iterator[Object]:
    """The journals of the writes that have committed, and have not finished publishing."""
    named = {each.name: each for each in objects}
    for each in objects:
        folder = each.name[: each.name.rfind("/") + 1]
        if each.write_id and (journal := named.get(staging_of(folder, each.write_id) + JOURNAL)):
            yield journal


def as_settled(bucket: "Bucket", prefix: str, objects: list[Object]) -> dict[str, Object] | None:
    """What the objects under `prefix` will be once every commit is carried out. None if they are out of date."""
    files = {each.name: each for each in objects if not STAGING.search(each.name, len(prefix))}
    for journal in unsettled(objects):
        if (write := read(bucket, journal)) is None:
            return None
        for each in write.superseded(objects):
            files.pop(each.name, None)
        for name, each in write.staged(objects).items():
            is_published = name in files and (files[name].size, files[name].crc32c) == (each.size, each.crc32c)
            if name.startswith(prefix) and not is_published:
                files[name] = each
    return files
