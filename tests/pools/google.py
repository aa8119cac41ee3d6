"""Stands for Google before a GKE cluster: it issues tokens, describes the cluster and tells it whose a token is."""

import json
import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from tests.processes import wait_until

CLUSTER = {"gke_project": "research", "gke_location": "us-east5", "gke_cluster": "tpus"}


class Google:
    def __init__(self, cluster, user):
        self._cluster, self._user, self.valid = cluster, user, set()
        google = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, document = google._answer(self.path.partition("?")[0], self.headers, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def expire_tokens(self):
        """Returns once a new one has been asked for. The API server trusts a token for ten seconds more."""
        self.valid.clear()
        wait_until(lambda: self.valid)

    def key(self):
        account = {"type": "service_account", "project_id": "research", "client_email": "airflow@research.example"}
        return account | {"private_key": self._cluster.key.read_text(), "token_uri": f"{self.url}/token"}

    def _answer(self, path, headers, body):
        if path == "/token":
            self.valid.add(token := f"ya29.{secrets.token_hex(8)}")
            return 200, {"access_token": token, "expires_in": 3600}
        if path == "/review":
            review = json.loads(body)
            is_valid = review["spec"]["token"] in self.valid
            return 200, review | {"status": {"authenticated": is_valid, "user": {"username": self._user}}}
        if headers.get("Authorization", "").removeprefix("Bearer ") not in self.valid:
            return 401, {"error": {"message": "Invalid credentials."}}
        if path != "/v1/projects/{gke_project}/locations/{gke_location}/clusters/{gke_cluster}".format(**CLUSTER):
            return 404, {"error": {"message": f"Not found: {path}."}}
        authority = {"clusterCaCertificate": self._cluster.authority()}
        return 200, {"endpoint": f"127.0.0.1:{self._cluster.port}", "masterAuth": authority}
