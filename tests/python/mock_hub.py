"""A Hugging Face hub and its CDN on loopback, with the variations of mirrors and the faults of networks."""

import hashlib
import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

SIGNATURE = "signed-by-the-hub"


def etag_of(path, body):
    if path.endswith(".safetensors"):
        return hashlib.sha256(body).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut: int | None = None  # The connection closes after that many bytes of the body.
    pause: int | None = None  # After that many bytes, the rest waits for `Hub.proceed`.


@dataclass
class Request:
    server: str
    method: str
    target: str
    headers: dict

    @property
    def file(self):
        return unquote(urlsplit(self.target).path.rsplit("/", 1)[-1])


def refusal(status, code):
    return Reply(status, {"X-Error-Code": code})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub = self.server.hub
        request = Request(self.server.role, self.command, self.path, dict(self.headers))
        hub.requests.append(request)
        reply = hub.answer(request)
        reply = hub.tamper(request, reply) or reply
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        body = reply.body[: reply.cut] if self.command == "GET" else b""
        self.close_connection = reply.cut is not None
        with suppress(OSError):
            self.wfile.write(body[: reply.pause])
            if reply.pause is not None:
                hub.proceed.wait(100)
                self.wfile.write(body[reply.pause :])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub:
    """Serves one model. `tamper(request, reply)` may change a reply, or return another."""

    def __init__(self, name, tls=None):
        self.name, self.commits, self.refs, self.requests = name, {}, {}, []
        self.api = {"revision", "tree"}
        self.token = None  # If set, the model is gated.
        self.tamper = lambda request, reply: None
        self.proceed = threading.Event()
        self._servers = []
        self.url, self.cdn = self._serve("hub", tls), self._serve("cdn", tls)

    def _serve(self, role, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role, server.handle_error = self, role, lambda *_: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)
        return f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"

    def close(self):
        self.proceed.set()
        while self._servers:
            self._servers[-1].shutdown()
            self._servers.pop().server_close()

    def publish(self, files, ref="main"):
        commit = self.refs[ref] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        return commit

    def downloads(self, file=None):
        """The requests for a file's bytes, without the redirects that led to them."""
        found = [r for r in self.requests if r.method == "GET" and "/api/" not in r.target]
        found = [r for r in found if r.server == "cdn" or not r.file.endswith(".safetensors")]
        return [request for request in found if file in (None, request.file)]

    def answer(self, request):
        url = urlsplit(request.target)
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        if request.server == "cdn":
            return self._bytes(request, self.commits[parts[0]]["/".join(parts[1:])], {"ETag": '"of-the-cdn"'})
        is_api = parts[0] == "api"
        owner, name, kind, revision, *path = parts[2:] if is_api else parts
        if is_api and kind not in self.api:
            return refusal(404, "RepoNotFound")
        if f"{owner}/{name}" != self.name:
            return refusal(401, "RepoNotFound")
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return refusal(404, "RevisionNotFound")
        if kind == "revision":
            siblings = [{"rfilename": path} for path in self.commits[commit]]
            return Reply(body=json.dumps({"id": self.name, "sha": commit, "siblings": siblings}).encode())
        if kind == "tree":
            return self._tree(url, self.commits[commit])
        return self._file(request, commit, "/".join(path))

    def _tree(self, url, files, page=4):
        entries = []
        for path, body in files.items():
            entries.append({"type": "file", "path": path, "size": len(body), "oid": etag_of("", body)})
            if path.endswith(".safetensors"):
                entries[-1]["lfs"] = {"oid": etag_of(path, body), "size": len(body), "pointerSize": 134}
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        more = {"Link": f'<{self.url}{url.path}?cursor={start + page}>; rel="next"'}
        return Reply(200, more if start + page < len(entries) else {}, json.dumps(entries[start:][:page]).encode())

    def _file(self, request, commit, path):
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return refusal(403 if "Authorization" in request.headers else 401, "GatedRepo")
        if (body := self.commits[commit].get(path)) is None:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = f'"{etag_of(path, body)}"'
        if not path.endswith(".safetensors"):
            return self._bytes(request, body, {"X-Repo-Commit": commit, "ETag": f"W/{etag}"})
        location = f"{self.cdn}/{commit}/{quote(path)}?signature={SIGNATURE}"
        return Reply(
            302, {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "X-Linked-Size": len(body), "Location": location}
        )

    @staticmethod
    def _bytes(request, body, headers):
        if "Range" not in request.headers:
            return Reply(200, headers, body)
        start = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        return Reply(206, headers | {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}, body[start:])
