"""Retry what may pass, and put the rest in our own words.

The libraries' errors are never quoted or chained: their text can hold a token, or the address of an upload session.
"""

import http.client
import json
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth.exceptions import GoogleAuthError, InvalidOperation, TransportError
from google.cloud.storage.exceptions import DataCorruption

from tensorferry.errors import RequestError, StorageError, TensorferryError
from tensorferry.storage.gcs.objects import AbsentError, ConflictError
from tensorferry.storage.identity import Identity

T = TypeVar("T")

FIRST_WAIT_SECONDS = 0.1
PATIENCE_SECONDS = 120.0
_LONGEST_WAIT_SECONDS = 16.0
_DAMAGE_TRIES = 4  # damage in transit does not strike again and again


class DamageError(Exception):
    """The bytes that arrived are not the ones that were sent."""


_BROKEN_CONNECTION = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, TransportError)
_FAULTS = (GoogleAPICallError, GoogleAuthError, DataCorruption, DamageError, *_BROKEN_CONNECTION)


def retried(call: Callable[[], T], uri: str, permission: str, identity: Identity) -> T:
    """`call` must be safe to repeat. `permission` is the one that it needs on `uri`."""
    wait, deadline, damaged = FIRST_WAIT_SECONDS, None, 0
    while True:
        try:
            return call()
        except _FAULTS as error:
            failure, may_pass = _explain(error, uri, permission, identity)
            damaged += _is_damage(error)
        deadline = deadline or time.monotonic() + PATIENCE_SECONDS
        if not may_pass or damaged == _DAMAGE_TRIES or time.monotonic() > deadline:
            raise failure
        time.sleep(wait * random.SystemRandom().uniform(0.5, 1))
        wait = min(2 * wait, _LONGEST_WAIT_SECONDS)


def _explain(error: Exception, uri: str, permission: str, identity: Identity) -> tuple[TensorferryError, bool]:
    """Our error, and whether to try again."""
    if _is_damage(error):
        return StorageError(f"{uri} does not match its CRC32C checksum, even after several tries."), True
    if isinstance(error, _BROKEN_CONNECTION):
        return StorageError(f"Cannot reach {uri}: the connection keeps failing ({type(error).__name__})."), True
    if isinstance(error, GoogleAuthError):
        return _no_token(error, uri, identity)
    assert isinstance(error, GoogleAPICallError)
    status, reason = int(error.code or error.response.status_code), _reason(error)
    if status == 404:
        return AbsentError(f"{uri} does not exist."), False
    if status == 412:
        return ConflictError(f"{uri} was changed by another writer."), False
    if status == 401:
        return RequestError(f"Google does not accept {identity!r} for {uri}. {reason}".strip()), False
    if status == 403:
        return RequestError(f"Access to {uri} is denied: {identity!r} must have {permission}. {reason}".strip()), False
    if _is_transient(status):
        return StorageError(f"Requests for {uri} keep failing with status {status}. {reason}".strip()), True
    return RequestError(f"A request for {uri} was refused with status {status}. {reason}".strip()), False


def _no_token(error: GoogleAuthError, uri: str, identity: Identity) -> tuple[TensorferryError, bool]:
    if isinstance(error, InvalidOperation):  # anonymous credentials, asked for a token after a 401
        return RequestError(f"{uri} is not open to anonymous callers. Give the connection a key."), False
    status = re.search(r'"code":\s*(\d+)', str(error))  # IAM's answer is passed on as text
    if error.retryable or (status and _is_transient(int(status[1]))):
        return StorageError(f"Google's token service keeps failing for {identity!r}."), True
    cause = re.search(r"\b(?:invalid|unauthorized|disabled|access)_[a-z]+(?=:)", str(error))
    advice = (
        "Each account in the chain needs roles/iam.serviceAccountTokenCreator on the next."
        if identity.impersonation_chain and not cause
        else f"The credentials may have expired or been revoked{f' ({cause[0]})' if cause else ''}."
    )
    return RequestError(f"Google gives no token for {identity!r}, so {uri} is out of reach. {advice}"), False


def _is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _is_damage(error: Exception) -> bool:
    if isinstance(error, GoogleAPICallError):
        return error.code == 400 and "crc32c" in _reason(error).lower()
    return isinstance(error, DamageError | DataCorruption)


def _reason(error: GoogleAPICallError) -> str:
    """The service's own sentence."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return str(json.loads(error.response.content)["error"]["message"])
    return ""
