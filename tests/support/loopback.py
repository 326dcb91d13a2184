"""Mock HTTP servers on 127.0.0.1, for testing the real clients."""

import base64
import hashlib
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop"


@contextmanager
def serve(respond, tls=None, port=0):
    """Yield the URL of a server. `respond(request, body)` returns (status, payload[, headers]), or DROP to close.

    A payload that is an iterator is sent as server-sent events.
    """

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            reply = respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if reply == DROP:
                return
            status, payload, *headers = reply
            if isinstance(payload, Iterator):
                return self.send_events(payload)
            data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **dict(*headers),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data)

        def send_events(self, chunks):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks:
                    if chunk == DROP:
                        return
                    event = f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk)}\n\n".encode()
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
                self.wfile.write(b"0\r\n\r\n")

        do_GET = do_POST = do_PUT = do_HEAD = handle_request

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", port), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def redirect_hub_client(url, monkeypatch):
    """Point the Hub client at `url`. It builds download URLs from a second constant, so both are patched."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")


def make_completion(content, finish_reason="stop", model=None, **fields):
    """Return a (status, payload) response with one choice, whose message has `content` and `fields`."""
    message = {"role": "assistant", "content": content, **fields}
    return 200, {"model": model, "choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]}


def make_chunk(content=None, finish_reason=None, **fields):
    """Return one chunk of a streamed completion, whose delta has `content` and `fields`."""
    return {"choices": [{"index": 0, "delta": {"content": content, **fields}, "finish_reason": finish_reason}]}


def stream_words(text, finish_reason="stop", delay=0.0):
    """Yield the chunks of a streamed completion of `text`, a word every `delay` seconds."""
    for word in re.findall(r"\s*\S+", text):
        time.sleep(delay)
        yield make_chunk(word)
    yield from (make_chunk(finish_reason=finish_reason), "[DONE]")


@dataclass
class FakeHub:
    """One model repository. Each commit request consumes one of `faults`, if any remain."""

    exists: bool = False
    private: bool = True
    files: dict = field(default_factory=dict)
    proposed_files: dict = field(default_factory=dict)
    blobs: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)
    card_checks: list = field(default_factory=list)
    commits: int = 0
    requests: int = 0

    def __call__(self, request, body):
        self.requests += 1
        path, url, sha = request.path.split("?")[0], f"http://{request.headers['Host']}", f"{self.commits:040d}"
        if path == "/api/repos/create":
            settings = json.loads(body)
            self.exists, self.private = True, settings.get("private", settings.get("visibility") == "private")
            return 200, {"url": f"{url}/team/audit"}
        if path == "/api/validate-yaml":
            return self.card_checks.pop(0) if self.card_checks else (200, {})
        if not self.exists:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if "/preupload/" in path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in json.loads(body)["files"]
            }
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return 200, {"objects": [{**o, "actions": {"upload": {"href": f"{url}/blob/{o['oid']}"}}} for o in objects]}
        if path.startswith("/blob/"):
            self.blobs[path.removeprefix("/blob/")] = body
            return 200, {}
        if "/commit/" in path:
            return self.commit(request, body, url, sha)
        if "/resolve/" in path:
            return 200, self.files[path.rpartition("/")[2]], {"ETag": '"card"', "X-Repo-Commit": sha}
        siblings = [
            {
                "rfilename": name,
                "lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
                if name.endswith(".safetensors")
                else None,
            }
            for name, data in self.files.items()
        ]
        return 200, {"id": "team/audit", "private": self.private, "sha": sha, "siblings": siblings}

    def commit(self, request, body, url, sha):
        if self.faults:
            fault = self.faults.pop(0)
            return fault if not isinstance(fault, int) else (fault, {"error": request.headers["Authorization"]})
        is_proposal = "create_pr" in request.path
        files = self.proposed_files if is_proposal else self.files
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del files[value["path"]]
            elif line["key"] != "header":
                files[value["path"]] = (
                    self.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        self.commits += 1
        return 200, {
            "commitUrl": f"{url}/team/audit/commit/{sha}",
            "commitOid": sha,
            "pullRequestUrl": f"{url}/team/audit/discussions/1" if is_proposal else None,
        }
