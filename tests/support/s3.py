"""moto's S3 server on loopback, behind a counter that can also refuse and fail."""

import logging
import os
import threading
import uuid
from contextlib import closing, contextmanager

import requests
from huggingface_hub import constants

KEY = "dummy-key"
SECRET = "dummy-secret"


class S3:
    """Its one bucket is at `url`."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.bucket = f"models-{uuid.uuid4().hex[:8]}"  # moto's state outlives a server
        self.url = f"s3://{self.bucket}"
        self.ranges = []  # of weights, that were sent
        self.before_weights = lambda: None  # called as a request for weights arrives
        self.down = False
        self._send("PUT", "", b"")

    @property
    def weights_sent(self):
        return sum(end - start for start, end in self.ranges)

    def environment(self):
        """With every other AWS_ variable unset, a client can find no other server and no other credentials."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
        }

    def publish(self, folder, prefix="tiny"):
        for path in folder.iterdir():
            self._send("PUT", f"/{prefix}/{path.name}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def delete(self, key):
        self._send("DELETE", f"/{key}", b"")

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _send(self, method, key, content):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        url = f"{self.endpoint}/{self.bucket}{key}"
        signed = AWSRequest(method, url, {"Content-Type": "application/octet-stream"}, content)
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
        requests.request(method, url, data=content, headers=dict(signed.headers), timeout=60).raise_for_status()

    def _answer(self, request, respond):
        weights = request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(".safetensors")
        if weights:
            self.before_weights()
        if self.down:
            return _error(respond, "503 Service Unavailable", "ServiceUnavailable")
        if f"Credential={KEY}/" not in request.get("HTTP_AUTHORIZATION", ""):
            return _error(respond, "403 Forbidden", "InvalidAccessKeyId")
        if weights:
            first, last = map(int, request["HTTP_RANGE"].removeprefix("bytes=").split("-"))
            self.ranges.append((first, last + 1))
        return self._moto(request, respond)


def _error(respond, status, code):
    respond(status, [("Content-Type", "application/xml")])
    return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


@contextmanager
def s3_server(monkeypatch, home):
    """This process and those that it starts use only this server. This one caches in `home`."""
    with closing(S3()) as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(home))
        yield server


def cache_in(home):
    """For a forked worker's `before`."""
    constants.HF_ASSETS_CACHE = str(home)
