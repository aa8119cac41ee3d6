"""What Google Cloud Storage does and the emulator does not: preconditions, generations, pages and long copies."""

import base64
import http.client
import json
import re
import secrets
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import google_crc32c

_ROUTE = re.compile(
    r"(?:/(?P<api>upload|download))?/storage/v1/b/(?P<bucket>[^/]+)/o(?:/(?P<name>[^/]+))?"
    r"(?:/(?P<verb>compose|rewriteTo)(?:/b/(?P<to_bucket>[^/]+)/o/(?P<to_name>[^/]+))?)?"
)


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)

    @classmethod
    def of(cls, document, status=200):
        return cls(status, json.dumps(document).encode(), {"Content-Type": "application/json"})

    @classmethod
    def error(cls, status, message="The test server refuses."):
        return cls.of({"error": {"code": status, "message": message}}, status)


class Request:
    """`kind` is list, stat, read, upload, compose, rewrite, delete, batch or other. `name` is the object acted on."""

    def __init__(self, method, target, headers, body):
        self.method, self.target, self.headers, self.body = method, target, headers, body
        self.path, self.query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query, True))
        self.kind, self.bucket, self.name = "batch" if self.path.startswith("/batch/") else "other", None, ""
        self.metadata, self.content, self.caller = None, None, None
        if not (route := _ROUTE.fullmatch(self.path)):
            return
        self.bucket, self.name = route["bucket"], unquote(route["name"] or self.query.get("prefix", ""))
        if route["api"] == "upload":
            self.kind = "upload"
            self._parse_upload()
        elif route["verb"] == "rewriteTo":
            self.kind, self.source = "rewrite", (self.bucket, self.name)
            self.bucket, self.name = route["to_bucket"], unquote(route["to_name"])
        elif route["verb"] or method != "GET":
            self.kind = route["verb"] or method.lower()
        else:
            self.kind = "read" if route["api"] else "stat" if route["name"] else "list"

    def _parse_upload(self):
        if self.query.get("uploadType") == "multipart":
            boundary = self.body[: self.body.index(b"\r\n")]
            end = self.body.index(b"\r\n" + boundary)
            self.metadata = json.loads(self.body[:end].partition(b"\r\n\r\n")[2])
            self.content = self.body[self.body.index(b"\r\n\r\n", end) + 4 : self.body.rindex(b"\r\n" + boundary)]
        elif self.method == "POST":
            self.metadata = json.loads(self.body)
        self.name = self.query.get("name") or self.metadata["name"]


class Service:
    """One request reaches the emulator at a time, which is what makes a check and its write atomic."""

    def __init__(self, emulator):
        self.page_size, self.rewrite_calls = 1000, 1
        self._emulator, self._lock = urlsplit(emulator).netloc, threading.Lock()
        self._multipart_uploads = {}

    def answer(self, request):
        with self._lock:
            if "uploads" in request.query or "uploadId" in request.query:
                return self._xml_multipart(request)
            wanted = request.query.get("ifGenerationMatch")
            if wanted is not None and int(wanted) != (live := self._generation(request.bucket, request.name)):
                return Reply.error(412 if live or request.kind != "delete" else 404)
            return getattr(self, f"_{request.kind}", self._forward)(request)

    def _send(self, method, target, body=b"", headers=()):
        connection = http.client.HTTPConnection(self._emulator)
        try:
            connection.request(method, target, body, dict(headers))
            response = connection.getresponse()
            return Reply(response.status, response.read(), dict(response.getheaders()))
        finally:
            connection.close()

    def _forward(self, request):
        return self._send(request.method, request.target, request.body, request.headers)

    def _generation(self, bucket, name):
        reply = self._send("GET", _object_path(bucket, name))
        return int(json.loads(reply.body)["generation"]) if reply.status == 200 else 0

    def _lacks(self, bucket, name, generation):
        return not (live := self._generation(bucket, name)) or int(generation or live) != live

    def _read(self, request):
        if self._lacks(request.bucket, request.name, request.query.get("generation")):
            return Reply.error(404, "No such object.")
        return self._forward(request)

    def _list(self, request):
        if (reply := self._forward(request)).status != 200:
            return reply
        found = json.loads(reply.body)
        named = {item["name"]: item for item in found.get("items", [])} | dict.fromkeys(found.get("prefixes", []))
        names = [name for name in sorted(named) if name > request.query.get("pageToken", "")]
        page = names[: self.page_size]
        following = {"nextPageToken": page[-1]} if len(names) > len(page) else {}
        items, prefixes = [named[name] for name in page if named[name]], [name for name in page if not named[name]]
        return Reply.of({"items": items, "prefixes": prefixes} | following)

    def _upload(self, request):
        if request.content is not None:  # the emulator takes a tenth of a second to parse each megabyte of this form
            return self._store(request.bucket, request.metadata, request.content, request.headers)
        reply = self._forward(request)
        if "Location" in reply.headers:  # so that the later requests of the session name their object too
            reply.headers["Location"] += "&" + urlencode({"name": request.name})
        return reply

    def _store(self, bucket, metadata, content, headers):
        host, target = {"Host": headers["Host"]}, f"/upload/storage/v1/b/{bucket}/o?uploadType=resumable"
        opened = self._send("POST", target, json.dumps(metadata), host | {"Content-Type": "application/json"})
        if opened.status != 200:
            return opened
        session = urlsplit(opened.headers["Location"])
        stored = self._send("PUT", f"{session.path}?{session.query}", content, host)
        if stored.status == 412 and b"crc32c" in stored.body:  # Google's testbench answers so, and the service with 400
            stored.status = 400
        return stored

    def _compose(self, request):
        document = json.loads(request.body)
        sources = document["sourceObjects"]
        if not 1 <= len(sources) <= 32:
            return Reply.error(400, "A compose takes from 1 to 32 sources.")
        if any(self._lacks(request.bucket, each["name"], each.get("generation")) for each in sources):
            return Reply.error(404, "No such object.")
        reply = self._forward(request)
        for each in sources if document.get("deleteSourceObjects") and reply.status == 200 else ():
            self._send("DELETE", _object_path(request.bucket, each["name"]))
        return reply

    def _rewrite(self, request):
        if self._lacks(*request.source, request.query.get("sourceGeneration")):
            return Reply.error(404, "No such object.")
        if (calls := int(request.query.get("rewriteToken", 0)) + 1) < self.rewrite_calls:
            return Reply.of({"done": False, "rewriteToken": str(calls), "totalBytesRewritten": 0, "objectSize": 1})
        query = {name: value for name, value in request.query.items() if name != "rewriteToken"}
        while True:  # an emulator may have tokens of its own
            reply = self._send(request.method, f"{request.path}?{urlencode(query)}", request.body, request.headers)
            if reply.status != 200 or (found := json.loads(reply.body))["done"]:
                return reply
            query["rewriteToken"] = found["rewriteToken"]

    def _xml_multipart(self, request):
        """Only the stock client's `transfer_manager` uses this, as a peer in the benchmark."""
        if "uploads" in request.query:
            self._multipart_uploads[upload := secrets.token_hex(8)] = {}
            xml = f'<Result xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><UploadId>{upload}</UploadId></Result>'
            return Reply(200, xml.encode())
        if request.method == "PUT":
            self._multipart_uploads[request.query["uploadId"]][int(request.query["partNumber"])] = request.body
            crc = base64.b64encode(google_crc32c.value(request.body).to_bytes(4)).decode()
            return Reply(200, headers={"ETag": request.query["partNumber"], "X-Goog-Hash": f"crc32c={crc}"})
        parts = self._multipart_uploads.pop(request.query["uploadId"])
        _, bucket, name = request.path.split("/", 2)
        content = b"".join(parts[number] for number in sorted(parts))
        return self._store(bucket, {"name": unquote(name)}, content, request.headers)


def _object_path(bucket, name):
    return f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}"
