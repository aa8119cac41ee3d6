"""The requests that we make of a bucket. Each is retried, is safe to repeat, and checks CRC32C where there is one."""

import base64
import io
import mimetypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import google_crc32c
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from google.cloud import storage
from requests.adapters import HTTPAdapter  # type: ignore[import-untyped, unused-ignore]

from tensorferry.errors import RequestError, StorageError
from tensorferry.storage import network
from tensorferry.storage.gcs import faults
from tensorferry.storage.gcs.objects import AbsentError, ConflictError, Object, joined_crc32c
from tensorferry.storage.identity import Identity, credentials
from tensorferry.threads import Pool
from tensorferry.units import MiB

T = TypeVar("T")

STALL_SECONDS = 30.0
_SERVER_COPY_STALLS = 4  # the service is silent while it copies
_RECEIVE_BYTES = MiB // 2
_WRITE_ID = "tensorferry-write"
_LISTED = "nextPageToken,prefixes,items(name,generation,size,crc32c,metadata,contentEncoding,timeCreated)"
_GET, _CREATE, _DELETE = "storage.objects.get", "storage.objects.create", "storage.objects.delete"


def connect(identity: Identity, name: str) -> "Bucket":
    return _connect(identity, name, os.environ.get("STORAGE_EMULATOR_HOST", "").strip().rstrip("/"), os.getpid())


@lru_cache(maxsize=16)
def _connect(identity: Identity, name: str, emulator: str, process: int) -> "Bucket":
    """A forked process must not share its parent's connections."""
    signer = credentials(Identity(anonymous=True) if emulator and identity == Identity() else identity)
    session = AuthorizedSession(signer)
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=2 * network.THREADS))  # jobs, and the ranges that they split
    endpoint = emulator if "://" in emulator or not emulator else f"http://{emulator}"
    client = storage.Client(None, signer, session, client_options={"api_endpoint": endpoint or None})
    client._bucket_metadata_cache = None  # or it asks about the bucket, for its tracing, with a right that we lack
    return Bucket(client.bucket(name), session, identity)


class Bucket:
    def __init__(self, bucket: Any, session: Any, identity: Identity) -> None:
        self._bucket, self._session, self._identity = bucket, session, identity
        self.readers = Pool(network.THREADS, thread_name_prefix="tensorferry-read")
        """For calls of `read` alone, which wait for nothing else."""

    def uri(self, name: str) -> str:
        return f"gs://{self._bucket.name}/{name}"

    def listing(self, prefix: str, *, deep: bool) -> tuple[list[Object], list[str]]:
        """The objects under `prefix`. Unless `deep`, those in folders are left out, and the folders are given."""
        objects: list[Object] = []
        folders: list[str] = []

        def read_page(token: str | None) -> str | None:
            options = {"delimiter": None if deep else "/", "fields": _LISTED, "page_token": token}
            pages = self._bucket.list_blobs(prefix=prefix, **options, **_once())
            page = next(pages.pages)
            objects.extend(map(_object, page))
            folders.extend(page.prefixes)
            return pages.next_page_token

        token = None
        try:
            while token := self._retried(partial(read_page, token), prefix, "storage.objects.list"):
                pass
        except AbsentError:
            raise RequestError(f"Cannot use {self.uri(prefix)}: there is no bucket {self._bucket.name!r}.") from None
        return objects, folders

    def stat(self, name: str) -> Object | None:
        blob = self._retried(partial(self._bucket.get_blob, name, **_once()), name, _GET)
        return None if blob is None else _object(blob)

    def read(self, source: Object, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers` with consecutive bytes of that generation, in one request."""
        length = sum(map(len, buffers))
        # The library's download hands over 8 KiB at a time, or else holds a second copy of the whole range.
        url = f"{self._bucket.client.api_endpoint}/download/storage/v1{self._bucket.blob(source.name).path}"
        query = {"alt": "media", "generation": source.generation}
        headers = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}

        def receive() -> None:
            with self._session.get(url, params=query, headers=headers, stream=True, timeout=STALL_SECONDS) as response:
                if not response.ok:
                    raise from_http_response(response)
                if response.status_code != 206 and length != source.size:
                    raise StorageError(f"The server of {self.uri(source.name)} ignores byte ranges.")
                stream, crc = io.BufferedReader(response.raw, _RECEIVE_BYTES // 8), 0
                response.raw.auto_close = False  # or the buffer's last bytes could not be read
                for buffer in buffers:
                    for start in range(0, len(buffer), _RECEIVE_BYTES):
                        piece = buffer[start : start + _RECEIVE_BYTES]
                        if stream.readinto(piece) != len(piece):
                            raise ConnectionResetError
                        crc = google_crc32c.extend(crc, piece) if length == source.size else 0
            if length == source.size and crc != source.crc32c:
                raise faults.DamageError

        if length:
            self._retried(receive, source.name, _GET)

    def read_all(self, source: Object) -> bytes:
        data = bytearray(source.size)
        self.read(source, 0, [memoryview(data)])
        return bytes(data)

    def put(self, name: str, data: bytes | memoryview, *, generation: int | None = None) -> Object:
        """Upload. With `generation`, the object must be at that one, where 0 means absent.

        A view, which must be under 100 MiB, is sent without being copied.
        """
        crc = google_crc32c.extend(0, data)
        options = {"checksum": None, "if_generation_match": generation, **_once()}

        def send() -> Object:
            blob = self._blob(name)
            blob.crc32c = base64.b64encode(crc.to_bytes(4)).decode()  # the service refuses other bytes
            try:
                if isinstance(data, bytes):
                    blob.upload_from_file(io.BytesIO(data), size=len(data), **options)
                else:  # with no size the library opens a session, the one way in which it sends what it is given
                    blob.upload_from_file(_View(data), **options)
            except GoogleAPICallError as error:
                is_session_lost = error.code in (404, 410) and error.response.request.method == "PUT"
                raise ConnectionResetError if is_session_lost else error from None
            except ValueError as error:  # the service kept only some of the bytes, and the library cannot go back
                raise error if isinstance(error, GoogleAuthError) else ConnectionResetError from None
            return _checked(blob, len(data), crc)

        return self._written(send, name, len(data), crc, _CREATE)

    def compose(
        self,
        sources: list[Object],
        name: str,
        *,
        keep: bool = False,
        generation: int | None = None,
        write_id: str | None = None,
    ) -> Object:
        """Join up to 32 objects. Unless kept they are deleted, in the one way that soft delete does not bill for."""
        size, crc = sum(source.size for source in sources), joined_crc32c(sources)

        def send() -> Object:
            blob = self._blob(name)
            if write_id:
                blob.metadata = {_WRITE_ID: write_id}
            blob.compose(
                [self._bucket.blob(source.name, generation=source.generation) for source in sources],
                if_generation_match=generation,
                delete_source_objects=None if keep else True,
                **_once(_SERVER_COPY_STALLS),
            )
            return _checked(blob, size, crc)

        return self._written(send, name, size, crc, f"{_GET}, {_CREATE} and {_DELETE}", write_id)

    def copy(self, origin: "Bucket", source: Object, name: str) -> Object:
        """Copy within the service, which takes many requests between locations or storage classes."""
        blob, token = self._blob(name), None
        original = origin._bucket.blob(source.name, generation=source.generation)

        def advance() -> str | None:
            following = blob.rewrite(original, token, **_once(_SERVER_COPY_STALLS))[0]
            if not following:
                _checked(blob, source.size, source.crc32c)
            return following

        while token := self._retried(advance, name, f"{_CREATE}, and {_GET} on {origin.uri(source.name)}"):
            pass
        return _object(blob)

    def delete(self, target: Object) -> None:
        """Delete that generation, if it is still the live one."""
        call = partial(self._bucket.delete_blob, target.name, if_generation_match=target.generation, **_once())
        with suppress(AbsentError, ConflictError):
            self._retried(call, target.name, _DELETE)

    def discard(self, targets: Sequence[Object]) -> None:
        """Delete objects whose names are never used again, 100 to a request."""
        for start in range(0, len(targets), 100):
            some = targets[start : start + 100]
            try:
                with self._bucket.client.batch():
                    for target in some:
                        self._bucket.delete_blob(target.name, **_once())
            except Exception:  # a batch fails as a whole, without saying which of its requests did
                network.each(self.delete, some)

    def _blob(self, name: str) -> Any:
        blob = self._bucket.blob(name)
        blob.content_type = mimetypes.types_map.get(os.path.splitext(name)[1], "application/octet-stream")
        return blob

    def _written(
        self, send: Callable[[], Object], name: str, size: int, crc: int, permission: str, write_id: str | None = None
    ) -> Object:
        try:
            return self._retried(send, name, permission)
        except (AbsentError, ConflictError):
            # After a lost reply, the next try finds its sources gone or its condition false.
            found = self.stat(name)
            if found and (found.size, found.crc32c, found.write_id) == (size, crc, write_id):
                return found
            raise

    def _retried(self, call: Callable[[], T], name: str, permission: str) -> T:
        network.announce()
        return faults.retried(call, self.uri(name), permission, self._identity)


class _View:
    """A stream whose reads copy nothing."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def read(self, size: int) -> memoryview:
        taken = self._data[self._position : self._position + size]
        self._position += len(taken)
        return taken

    def tell(self) -> int:
        return self._position


def _once(stalls: int = 1) -> dict[str, Any]:
    return {"retry": None, "timeout": stalls * STALL_SECONDS}


def _object(blob: Any) -> Object:
    crc = int.from_bytes(base64.b64decode(blob.crc32c or ""))
    write_id = (blob.metadata or {}).get(_WRITE_ID)
    is_gzipped, created_at = blob.content_encoding == "gzip", blob.time_created.timestamp()
    size = blob.size or 0  # Google's testbench gives an empty object no size
    return Object(blob.name, blob.generation, size, crc, write_id, is_gzipped, created_at)


def _checked(blob: Any, size: int, crc: int) -> Object:
    stored = _object(blob)
    if (stored.size, stored.crc32c) != (size, crc):
        raise faults.DamageError
    return stored
