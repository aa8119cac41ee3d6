"""A `gs://` path with the part of `pathlib.Path` that reads.

Paths that derive from one parsed path share its identity and its listings. Each folder is listed once, so they see it
as it was then, and every read is of the generation that was listed.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Self

from tensorferry.errors import CorruptCheckpointError, RequestError
from tensorferry.storage import identity
from tensorferry.storage.gcs import journal
from tensorferry.storage.gcs.file import Blocks, GcsFile
from tensorferry.storage.gcs.objects import Object

if TYPE_CHECKING:
    from tensorferry.storage.gcs.client import Bucket

_URI = re.compile(r"gs:/+(?P<bucket>[a-z0-9][a-z0-9._-]*)(?P<key>/[^\0\r\n]*)?", re.IGNORECASE)
_HADOOP_FOLDER = "_$folder$"


@dataclass
class _Listing:
    files: dict[str, Object] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    has_placeholder: bool = False
    """Whether an object named like the folder, with a slash, stands for it."""


class _View:
    """What one identity has seen of a bucket. A prefix is empty, or ends in a slash."""

    def __init__(self, bucket_name: str, root: str, caller: identity.Identity) -> None:
        self.bucket_name, self.root, self.caller = bucket_name, root, caller
        self.blocks = Blocks()
        self._listings: dict[str, _Listing] = {}
        self._scans: dict[str, list[Object]] = {}
        self._stats: dict[str, Object | None] = {}

    @cached_property
    def bucket(self) -> "Bucket":
        from tensorferry.storage.gcs.client import connect

        return connect(self.caller, self.bucket_name)

    def listing(self, prefix: str) -> _Listing:
        if prefix not in self._listings and self._scan_above(prefix) is None:
            objects, folders = self.bucket.listing(prefix, deep=False)
            if any(each.write_id and journal.staging_of(prefix, each.write_id) in folders for each in objects):
                self.scan(prefix)
            else:
                visible = (folder for folder in folders if not journal.STAGING.match(folder, len(prefix)))
                listing = _Listing(folders={folder[len(prefix) : -1] for folder in visible})
                for each in objects:
                    _enter(listing, each.name[len(prefix) :], each)
                self._listings[prefix] = listing
        return self._listings.get(prefix) or _Listing()

    def scan(self, prefix: str) -> list[Object]:
        if (above := self._scan_above(prefix)) is not None:
            return [each for each in above if each.name.startswith(prefix)]
        files = None
        while files is None:
            objects, _ = self.bucket.listing(prefix, deep=True)
            files = journal.as_settled(self.bucket, prefix, objects)
        listings = {key: listing for key, listing in self._listings.items() if not key.startswith(prefix)}
        for name, each in files.items():
            *folders, last = name[len(prefix) :].split("/")
            current = prefix
            for folder in folders:
                listings.setdefault(current, _Listing()).folders.add(folder)
                current += f"{folder}/"
            _enter(listings.setdefault(current, _Listing()), last, each)
        self._listings, self._scans[prefix] = listings, objects
        return objects

    def find(self, key: str) -> Object | None:
        """A folder above the parsed path may be huge, or closed to the caller, so it is not listed for this."""
        prefix, name = key[: key.rfind("/") + 1], posixpath.basename(key)
        if prefix.startswith(self.root) or prefix in self._listings:
            return self.listing(prefix).files.get(name)
        if key not in self._stats:
            try:
                self._stats[key] = self.bucket.stat(key)
            except RequestError:
                if f"{key}/" == self.root and self.root not in self._scans:  # a source may be this one file
                    raise
                self._stats[key] = None
        return self._stats[key]

    def _scan_above(self, prefix: str) -> list[Object] | None:
        return next((objects for top, objects in self._scans.items() if prefix.startswith(top)), None)


def _enter(listing: _Listing, name: str, found: Object) -> None:
    if not name:
        listing.has_placeholder = True
    elif not name.endswith(_HADOOP_FOLDER) and name != journal.PLAIN_COMMIT:
        listing.files[name] = found


@dataclass(frozen=True, repr=False)
class GcsPath:
    bucket_name: str
    key: str
    """With no slash at either end."""
    _view: _View = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """The path belongs to the identity that is current now."""
        if not (match := _URI.fullmatch(text.strip())):
            raise RequestError(f"{text!r} is not of the form gs://bucket/path.")
        return cls._rooted(match["bucket"].lower(), _normal(match["key"] or ""), identity.current())

    @classmethod
    def _rooted(cls, bucket_name: str, key: str, caller: identity.Identity) -> Self:
        return cls(bucket_name, key, _View(bucket_name, key and f"{key}/", caller))

    def fresh(self) -> Self:
        """The same path and identity, with nothing remembered."""
        return self._rooted(self.bucket_name, self.key, self._view.caller)

    def at(self, key: str) -> Self:
        """Another path in the bucket."""
        return type(self)(self.bucket_name, _normal(key), self._view)

    @property
    def bucket(self) -> "Bucket":
        return self._view.bucket

    @property
    def prefix(self) -> str:
        """What the names of the folder's objects start with. The slash keeps `run/1` apart from `run/10`."""
        return self.key and f"{self.key}/"

    def __str__(self) -> str:
        return f"gs://{self.bucket_name}/{self.key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"GcsPath({str(self)!r})"

    def __truediv__(self, name: str | PurePath) -> Self:
        return self.at(f"{self.key}/{name}")

    def joinpath(self, *names: str | PurePath) -> Self:
        return self / "/".join(map(str, names))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> Self:
        return self.at(posixpath.dirname(self.key))

    def resolve(self) -> Self:
        return self

    def is_relative_to(self, other: object) -> bool:
        if not isinstance(other, GcsPath):
            return False
        return other.bucket_name == self.bucket_name and self.prefix.startswith(other.prefix)

    def stored(self) -> Object | None:
        """The object that holds this file."""
        is_parsed_folder = self.prefix == self._view.root and self.is_dir()
        return None if is_parsed_folder or not self.key else self._view.find(self.key)

    def is_file(self) -> bool:
        return self.stored() is not None

    def is_dir(self) -> bool:
        if self.key and self.parent.prefix.startswith(self._view.root):
            return self.name in self._view.listing(self.parent.prefix).folders
        return self._view.listing(self.prefix) != _Listing() or not self.key

    def exists(self) -> bool:
        """Beside the parsed path only files are looked for, which takes no right to list."""
        is_related = self.prefix.startswith(self._view.root) or self._view.root.startswith(self.prefix)
        return (is_related and self.is_dir()) or self.is_file()

    def iterdir(self) -> Iterator[Self]:
        listing = self._view.listing(self.prefix)
        return (self / name for name in sorted({*listing.files, *listing.folders} - {"", ".", ".."}))

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        listing = self._view.listing(self.prefix)
        for name in sorted(listing.folders if rest else {*listing.files, *listing.folders}):
            if name not in ("", ".", "..") and fnmatchcase(name, first):
                yield from (self / name).glob(rest) if rest else [self / name]

    def scan(self) -> list[Object]:
        """List all that is under the folder at once. The result is raw: it has the objects of unfinished writes."""
        return self._view.scan(self.prefix)

    def file(self) -> GcsFile:
        if (stored := self.stored()) is None:
            raise CorruptCheckpointError(f"{self} is missing. Copy the whole checkpoint again.")
        return GcsFile(self, stored, self._view.blocks)

    def read_bytes(self) -> bytes:
        return self.file().read()


def _normal(key: str) -> str:
    return posixpath.normpath(f"/{key}").strip("/")
