"""Stands in for Google's token and impersonation services, which have no emulator."""

import base64
import datetime
import ipaddress
import json
import secrets
import ssl
from functools import cache
from urllib.parse import parse_qs

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.gcs.proxy import Proxy
from tests.gcs.service import Reply


@cache
def _private_key():
    key = rsa.generate_private_key(65537, 2048)
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key, key.private_bytes(*form).decode()


def loopback_tls(path):
    """A server's context, with its certificate at `path`. google-auth impersonates over HTTPS only."""
    (key, pem), now, day = _private_key(), datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    name = x509.Name.from_rfc4514_string("CN=loopback")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    path.write_text(certificate.public_bytes(serialization.Encoding.PEM).decode() + pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


class Accounts(Proxy):
    def __init__(self):
        super().__init__("")
        self.issued, self.valid = {}, set()
        self.refused = set()
        """Accounts for which no token is given."""
        self.chains = []

    def key(self, email):
        return {
            "type": "service_account",
            "project_id": "test",
            "client_email": email,
            "private_key": _private_key()[1],
            "token_uri": f"{self.url}/token",
        }

    def bearer(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        token = headers.get("authorization", "").removeprefix("Bearer ")
        return self.issued[token] if token in self.valid else None

    def answer(self, request):
        if request.path == "/token":
            claims = parse_qs(request.body.decode())["assertion"][0].split(".")[1]
            email = json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"]
            if email in self.refused:
                return Reply.of({"error": "invalid_grant", "error_description": "Invalid JWT Signature."}, 400)
            return Reply.of({"access_token": self._issue(email), "expires_in": 3600})
        email = request.path.rpartition("/")[2].removesuffix(":generateAccessToken")
        if (caller := self.bearer(request)) is None or email in self.refused:
            return Reply.error(403, "Permission 'iam.serviceAccounts.getAccessToken' denied")
        self.chains.append([caller, *(json.loads(request.body)["delegates"] or ()), email])
        return Reply.of({"accessToken": self._issue(email), "expireTime": "2999-01-01T00:00:00Z"})

    def _issue(self, email):
        self.issued[token := f"ya29.{secrets.token_hex(16)}"] = email
        self.valid.add(token)
        return token
