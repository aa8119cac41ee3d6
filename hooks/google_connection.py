"""The identity that one of Airflow's `google_cloud_platform` connections stands for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.log import mask_secret

from tensorferry.errors import RequestError
from tensorferry.storage.identity import Identity

_LEGACY_PREFIX = "extra__google_cloud_platform__"
_UNSUPPORTED = ("key_secret_name", "idp_issuer_url")


def identity_of(gcp_conn_id: str | None, impersonation_chain: str | Sequence[str] | None = None) -> Identity:
    """With no connection, the default credentials. A key file is read here, so that the identity can travel."""
    if not gcp_conn_id:
        return Identity(impersonation_chain=_names(impersonation_chain))
    connection, where = BaseHook.get_connection(gcp_conn_id), f"The connection {gcp_conn_id!r}"
    if (connection.conn_type or "").replace("-", "_") != "google_cloud_platform":
        raise RequestError(f"{where} must have the type google_cloud_platform, not {connection.conn_type}.")
    try:
        # Not `extra_dejson`, which takes damaged extras for none, and so for the machine's own identity.
        extras = {k.removeprefix(_LEGACY_PREFIX): v for k, v in json.loads(connection.extra or "{}").items() if v}
        key = _key(extras)
    except OSError as error:
        raise RequestError(f"{where} names the key file {error.filename}: {error.strerror}.") from None
    except (ValueError, AttributeError):
        raise RequestError(f"{where} has extras, or a key, that are not a JSON object.") from None
    if unsupported := [name for name in _UNSUPPORTED if name in extras]:
        raise RequestError(f"{where} uses {unsupported[0]}, which is not supported. Use a key or impersonation_chain.")
    return Identity(
        key=key,
        impersonation_chain=_names(impersonation_chain or extras.get("impersonation_chain")),
        scopes=_names(extras.get("scope")),
        quota_project=extras.get("quota_project_id"),
        anonymous=str(extras.get("is_anonymous")).lower() == "true",
    )


def _key(extras: dict[str, Any]) -> str | None:
    """Each of these fields is a path, JSON text or an object."""
    given = extras.get("key_path") or extras.get("keyfile_dict") or extras.get("credential_config_file")
    if given is None:
        return None
    if isinstance(given, str):
        is_path = "key_path" in extras or ("keyfile_dict" not in extras and not given.lstrip().startswith("{"))
        given = json.loads(Path(given).expanduser().read_bytes() if is_path else given)
    if private_key := given.get("private_key"):
        given["private_key"] = private_key.replace("\\n", "\n")  # as a form field often has it
        mask_secret(given["private_key"])
    return json.dumps(given)


def _names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, value.split(",") if isinstance(value, str) else value or ())))
