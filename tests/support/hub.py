"""As much of the Hugging Face Hub as a download needs, on loopback: an API, and a CDN on another port.

It counts the bytes that it sends, and misbehaves on request.
"""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "someone/tiny"


def settings(endpoint, home):
    """What `huggingface_hub.constants` makes of HF_ENDPOINT and HF_HOME when it is imported."""
    return {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_ASSETS_CACHE": str(home / "assets"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
    }


def use_hub(endpoint, home):
    """For good, so only in a process of a test's own."""
    vars(constants).update(settings(endpoint, home))


class Hub:
    def __init__(self):
        self.commits = {}  # each one's files
        self.refs = {}
        self.sent = 0  # bytes of all bodies
        self.weights_sent = 0
        self.ranges = []  # asked of the CDN
        self.cdn_tokens = set()
        self.token = None  # if set, the model is gated
        self.refused = set()  # files that are not to be had
        # For the next answers of the CDN: a status, "whole", "shifted", or ("cut" | "short" | "stall", bytes).
        self.faults = []
        self.requests = []  # the method and path of each, the CDN's aside
        # Given each of those, it may return a status and headers to answer with, or "silence".
        self.intercept = lambda method, path: None
        self.large = (".safetensors",)  # files that lie on the CDN
        # Ways in which mirrors differ from the Hub.
        self.api = "whole"  # or "none", or "stale": it names a commit that it cannot list
        self.knows_commits = True  # or it serves only branches
        self.ignores_revisions = False  # and serves main
        self.missing = (404, {"X-Error-Code": "EntryNotFound"})  # the answer for a file that a commit lacks
        self.etag = lambda data: hashlib.sha256(data).hexdigest()
        self.gives_sizes = True
        self.serves_ranges = True
        self.released = threading.Event()  # ends a stall
        self.lock = threading.Lock()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for handler in (_Api, _Cdn)]
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self.cdn_url = f"http://localhost:{self._servers[1].server_port}"  # older clients know a CDN by its host alone
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, ref="main"):
        """Returns the commit."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def close(self):
        self.released.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with self.server.hub.lock:
                self.server.hub.sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Api(_Handler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if (answer := hub.intercept(self.command, path)) == "silence":
            return hub.released.wait()
        if answer:
            return self.answer(*answer)
        if f"/{REPOSITORY}/" not in path + "/":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        _, action, revision, file = (path.partition(REPOSITORY)[2].split("/", 3) + [""] * 3)[:4]
        if action != "resolve" and hub.api != "whole":
            if hub.api == "none" or action == "tree":
                return self.answer(404)
            return self.answer(200, body=json.dumps({"id": REPOSITORY, "sha": "0" * 40}).encode())
        if revision in hub.commits and not hub.knows_commits:
            return self.answer(404)
        commit = hub.refs["main"] if hub.ignores_revisions else hub.refs.get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            return self.resolve(commit, file, files.get(file))
        listed = {name: data for name, data in files.items() if name.startswith(file)}
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in listed.items()]
        model = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, body=json.dumps(listing if action == "tree" else model).encode())

    do_HEAD = do_GET

    def resolve(self, commit, file, data):
        hub, headers = self.server.hub, {"X-Repo-Commit": commit}
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if file in hub.refused:
            return self.answer(403)
        if data is None:
            status, explanation = hub.missing
            return self.answer(status, explanation and headers | explanation)
        etag = f'"{hub.etag(data)}"'
        if not file.endswith(hub.large):
            return self.answer(
                200, headers | {"ETag": etag} | ({} if hub.gives_sizes else {"Content-Length": None}), data
            )
        location = f"{hub.cdn_url}/{commit}/{file}?signature=secret"
        size = len(data) if hub.gives_sizes else None
        return self.answer(302, headers | {"Location": location, "X-Linked-ETag": etag, "X-Linked-Size": size})


class _Cdn(_Handler):
    def do_GET(self):
        hub = self.server.hub
        _, commit, file = urlsplit(self.path).path.split("/", 2)
        data, asked = hub.commits[commit][file], self.headers["Range"]
        with hub.lock:
            hub.cdn_tokens.add(self.headers["Authorization"])
            hub.ranges.append(asked)
            fault = hub.faults.pop(0) if hub.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        if fault == "whole" or asked is None or not hub.serves_ranges:
            return self.answer(200, body=data)
        first, last = (int(bound) - (fault == "shifted") for bound in asked.removeprefix("bytes=").split("-"))
        kind, count = fault if isinstance(fault, tuple) else (None, None)
        body = data[first : last + 1][:count]
        with hub.lock:
            hub.weights_sent += len(body)
        length = len(body) if kind == "short" else last + 1 - first
        self.answer(206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, body, length)
        if kind == "stall":
            hub.released.wait()
        return None
