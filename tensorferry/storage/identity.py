"""Who we are to Google. Google's libraries are imported only when credentials are made."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec

from tensorferry.errors import RequestError

_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)


class Identity(msgspec.Struct, frozen=True, omit_defaults=True):
    """With no fields, the application default credentials of the process that uses it."""

    key: str | None = None
    """A service account's key, or another of Google's credential files, as JSON text. It is a secret."""
    impersonation_chain: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    quota_project: str | None = None
    anonymous: bool = False

    def __repr__(self) -> str:
        if self.impersonation_chain:
            return self.impersonation_chain[-1]
        return "an anonymous caller" if self.anonymous else "the given key" if self.key else "the default credentials"


_current: ContextVar[Identity | None] = ContextVar("identity", default=None)


@contextmanager
def acting_as(identity: Identity | None) -> Iterator[None]:
    """A `gs://` path that is parsed inside the block belongs to `identity` from then on, on any thread."""
    token = _current.set(identity)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Identity:
    return _current.get() or Identity()


def credentials(identity: Identity) -> Any:
    """`google.auth` credentials, which can refresh themselves."""
    import google.auth
    from google.auth import exceptions, impersonated_credentials
    from google.auth.credentials import AnonymousCredentials

    if identity.anonymous:
        return AnonymousCredentials()
    scopes = list(identity.scopes or _SCOPES)
    source_scopes = list(_SCOPES) if identity.impersonation_chain else scopes
    found: Any
    if identity.key is None:
        try:
            found, _ = google.auth.default(source_scopes)
        except exceptions.DefaultCredentialsError:
            raise RequestError(
                "No Google credentials were found. Give the task a gcp_conn_id, set GOOGLE_APPLICATION_CREDENTIALS, "
                "or run `gcloud auth application-default login`."
            ) from None
    else:
        try:
            with warnings.catch_warnings(action="ignore"):  # that the file must be trusted; it is the user's own
                found, _ = google.auth.load_credentials_from_dict(msgspec.json.decode(identity.key), source_scopes)
        except (ValueError, exceptions.GoogleAuthError):  # their text can quote the key
            raise RequestError("The Google key is not a service account's key or a credential file.") from None
    if identity.impersonation_chain:
        *delegates, target = identity.impersonation_chain
        base = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS", "").rstrip("/")  # as for gcloud
        url = f"{base}/v1/projects/-/serviceAccounts/{target}:generateAccessToken" if base else None
        found = impersonated_credentials.Credentials(found, target, scopes, delegates, iam_endpoint_override=url)
    return found.with_quota_project(identity.quota_project) if identity.quota_project else found
