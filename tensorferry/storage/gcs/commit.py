"""All-or-nothing publication of a folder in a bucket, where nothing can be renamed.

A write builds in a staging folder. Its commit is one conditional write of one file, tagged with the write's id. From
then on our readers see the new checkpoint (see `journal`), and anyone may settle it: delete what it supersedes, then
move each staged file into place, with the indexes and markers last.

Settling only ever deletes generations that the journal lists, and only ever writes by moving a staged file. A write
starts once the one before is settled and its staging folder is gone, so a stale process has nothing left to move.
"""

import posixpath
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar

import msgspec

from tensorferry.errors import DestinationError, StorageError, TensorferryError
from tensorferry.storage import network
from tensorferry.storage.gcs import journal
from tensorferry.storage.gcs.journal import FINISHED, JOURNAL, STAGING, Journal, Write
from tensorferry.storage.gcs.objects import AbsentError, ConflictError, Object
from tensorferry.storage.gcs.path import GcsPath

if TYPE_CHECKING:
    from tensorferry.storage.gcs.client import Bucket

T = TypeVar("T")

MARKER = "commit_success.txt"
_INDEXES = ("_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "config.json", ".index.json", "saved_model.pb")


class Transaction:
    """A write to `destination`, which shows the folder as it was when the write began."""

    def __init__(self, destination: GcsPath) -> None:
        self.destination = settled(destination)
        self._write: Write | None = None
        self._may_have_committed = self._has_lost = False

    def begin(self, target: GcsPath, commit_file: GcsPath | None) -> GcsPath:
        """Set out to replace `target`, within the destination. Returns the folder in which to mirror the latter."""
        commit_file = commit_file or self.destination / journal.PLAIN_COMMIT
        top, folder, objects = self.destination.prefix, commit_file.parent.prefix, self.destination.scan()
        listed = Journal(
            depth=folder.count("/") - top.count("/"),
            commit_name=commit_file.name,
            commit_generation=_generation(objects, commit_file.key),
            superseded={
                each.name[len(top) :]: each.generation
                for each in objects
                if each.name.startswith(target.prefix) and not STAGING.match(each.name, len(folder))
            },
        )
        write = Write(folder, secrets.token_hex(6), listed)
        self.destination.bucket.put(write.staging + JOURNAL, msgspec.json.encode(listed))
        self._write, self._target = write, target
        if commit_file.name == journal.PLAIN_COMMIT:
            self.destination.bucket.put(write.staging + commit_file.name, b"Committed by Tensorferry.\n")
        return self.destination.at(write.staging).fresh()

    def commit(self) -> None:
        assert self._write is not None
        write, bucket = self._write, self.destination.bucket
        objects, _ = bucket.listing(write.destination, deep=True)
        name = write.commit_file
        staged = write.staged(objects).get(name)
        if staged is None or self._was_overtaken(objects):
            raise self._overtaken()
        self._may_have_committed = True
        try:
            done = bucket.compose([staged], name, generation=write.journal.commit_generation, write_id=write.write_id)
        except (AbsentError, ConflictError):
            self._may_have_committed = False
            raise self._overtaken() from None
        _settle(bucket, write, [done, *(each for each in objects if each.name not in (name, staged.name))])
        others = [each for each in objects if each.name.startswith(journal.beside(write.staging))]
        rivals = _stagings([each for each in others if not each.name.startswith(write.staging)], write.folder)
        network.each(partial(_remove_staging, bucket), rivals)
        self._write = None

    def _was_overtaken(self, objects: list[Object]) -> bool:
        """The commit's own condition cannot see a write of another shape, whose commit is another file."""
        assert self._write is not None
        before, prefix = set(self.destination.scan()), self._target.prefix
        changed = [each.name for each in objects if each not in before and each.name.startswith(prefix)]
        has_journal = any(each.name == self._write.staging + JOURNAL for each in objects)
        return not has_journal or not all(STAGING.search(name, len(prefix)) for name in changed)

    def _overtaken(self) -> StorageError:
        self._has_lost = True
        return StorageError(f"Another process wrote {self.destination} during this write, which changed nothing.")

    def abandon(self, error: BaseException) -> None:
        """Remove the staging folder, but for finished files that a retry can use."""
        if self._write is None or self._may_have_committed:
            return
        bucket, staging, was_overtaken = self.destination.bucket, self._write.staging, False
        with suppress(TensorferryError):  # the next write to the destination clears up
            objects, _ = bucket.listing(staging, deep=True)
            was_overtaken = self._has_lost or not _journal_of(objects)
            may_retry = isinstance(error, StorageError) or not isinstance(error, Exception)
            has_finished = any(each.name.startswith(staging + FINISHED) for each in objects)
            if may_retry and has_finished and not was_overtaken:
                bucket.discard([each for each in objects if each.name.startswith(staging + journal.PARTS)])
            else:
                _remove_staging(bucket, objects)
        if was_overtaken and isinstance(error, TensorferryError):  # whose cause is that the winner removed its files
            raise self._overtaken() from None


@contextmanager
def transaction(destination: GcsPath) -> Iterator[Transaction]:
    current = Transaction(destination)
    try:
        yield current
    except BaseException as error:
        current.abandon(error)
        raise


def settled(folder: GcsPath) -> GcsPath:
    """Finish the commits under `folder`, and remove the writes that can no longer commit. Returns it, scanned."""
    folder = folder.fresh()
    bucket = folder.bucket
    while pending := next(journal.unsettled(folder.scan()), None):
        if write := journal.read(bucket, pending):
            if not write.destination.startswith(folder.prefix):  # a journal is data, and must not lead outside
                raise DestinationError(
                    f"{folder} is part of an interrupted write to {folder.at(write.destination)}. Run that again first."
                )
            _settle(bucket, write, bucket.listing(write.destination, deep=True)[0])
        folder = folder.fresh()
    objects = folder.scan()
    doomed = [each for each in _stagings(objects, folder.prefix) if _is_doomed(bucket, each, objects)]
    network.each(partial(_remove_staging, bucket), doomed)
    return folder


def delete(folder: GcsPath, last: Collection[str]) -> None:
    if stored := folder.stored():
        folder.bucket.delete(stored)
        return
    objects = settled(folder).scan()
    network.each(partial(_remove_staging, folder.bucket), _stagings(objects, folder.prefix))
    names = {each.name[len(folder.prefix) :]: each for each in objects}
    _withdraw(folder.bucket, [each for name, each in names.items() if name not in last and not STAGING.search(name)])
    _withdraw(folder.bucket, [each for name, each in names.items() if name in last])


def _settle(bucket: "Bucket", write: Write, objects: list[Object]) -> None:
    """`objects` is a listing of the destination. Several processes may do this at once."""
    staged, live = write.staged(objects), {each.name: each for each in objects}
    staged.pop(write.commit_file, None)
    old = write.superseded(objects)
    # The files of a step stay until the new ones replace them, so that no reader falls back on an earlier step.
    replaced = {each.name for each in old if each.name in staged and not each.name.startswith(write.folder)}
    withdrawn = [each for each in old if each.name.startswith(write.folder)]
    _withdraw(bucket, withdrawn)
    for each in withdrawn:
        del live[each.name]

    def move(name: str) -> None:
        generation = live[name].generation if name in live else 0
        while True:
            try:
                bucket.compose([staged[name]], name, generation=generation)
                return
            except (AbsentError, ConflictError):
                found = bucket.stat(name)
                if bucket.stat(staged[name].name):
                    generation = found.generation if found else 0
                    continue
            commit = bucket.stat(write.commit_file)
            is_superseded = commit is not None and commit.write_id != write.write_id
            if is_superseded or (found and not name.startswith(write.folder)):  # another item may rewrite a step's file
                return
            raise StorageError(f"{bucket.uri(name)} was deleted while it was being published.")

    for wave in _waves(staged, lambda name: name):
        network.each(move, wave)
    _withdraw(bucket, [each for each in old if not each.name.startswith(write.folder) and each.name not in replaced])
    _remove_staging(bucket, bucket.listing(write.staging, deep=True)[0], journal_first=False)


def _withdraw(bucket: "Bucket", objects: list[Object]) -> None:
    for wave in reversed(_waves(objects, lambda each: each.name)):
        network.each(bucket.delete, wave)


def _waves(items: Iterable[T], name_of: Callable[[T], str]) -> list[list[T]]:
    """The order of publishing: data, then indexes, then markers from the innermost out."""

    def rank(item: T) -> tuple[int, int]:
        name = name_of(item)
        return (2, -name.count("/")) if posixpath.basename(name) == MARKER else (name.endswith(_INDEXES), 0)

    return [list(wave) for _, wave in groupby(sorted(items, key=rank), rank)]


def _stagings(objects: list[Object], prefix: str) -> list[list[Object]]:
    """The objects of each staging folder under `prefix`."""
    found: dict[str, list[Object]] = {}
    for each in objects:
        if each.name.startswith(prefix) and (match := STAGING.search(each.name, len(prefix))):
            found.setdefault(each.name[: match.end()], []).append(each)
    return list(found.values())


def _journal_of(staging: list[Object]) -> list[Object]:
    return [each for each in staging if journal.is_journal(each.name)]


def _is_doomed(bucket: "Bucket", staging: list[Object], objects: list[Object]) -> bool:
    """Whether the write has lost its journal, or expects a generation that is gone."""
    if not (found := _journal_of(staging)):
        # A listing in pages can miss the journal of a write that began meanwhile.
        return bucket.stat(journal.around(staging[0].name)[0] + JOURNAL) is None
    if (write := journal.read(bucket, found[0])) is None:
        return False
    return _generation(objects, write.commit_file) != write.journal.commit_generation


def _generation(objects: list[Object], name: str) -> int:
    return next((each.generation for each in objects if each.name == name), 0)


def _remove_staging(bucket: "Bucket", staging: list[Object], *, journal_first: bool = True) -> None:
    """A write that has lost its journal cannot commit. One that has committed is settled when its journal is gone."""
    journals = _journal_of(staging)
    for each in journals if journal_first else ():
        bucket.delete(each)
    bucket.discard([each for each in staging if each not in journals])
    for each in () if journal_first else journals:
        bucket.delete(each)
