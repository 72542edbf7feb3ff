"""A server on loopback that answers the Hugging Face client as the hub does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/tiny"


class StandInHub:
    """Serves one repository. While it `is_down`, it hangs up on every request."""

    def __init__(self):
        self.commits, self.refs, self.is_down, self.honours_ranges = {}, {}, False, True
        self.requests, self.downloads = [], []  # every path, and the files that were sent whole
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def push(self, folder, ref="main"):
        """Commits the folder's files, and returns the commit's hash."""
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        commit = self.refs[ref] = _hash(repr(files).encode())
        self.commits[commit] = files
        return commit

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.hub, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.is_down:
            return None
        route = rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(route, path)):
            return self._refuse("RepoNotFound")
        kind, revision, name = (unquote(part or "") for part in found.groups())
        if not (files := hub.commits.get(commit := hub.refs.get(revision or "main", revision))):
            return self._refuse("RevisionNotFound")
        if kind == "resolve":
            return self._send_file(name, files[name], commit)
        tree = [
            {"type": "file", "path": n, "size": len(c), "oid": _hash(c)} for n, c in files.items()
        ]
        answer = tree if kind == "tree" else {"id": REPOSITORY, "sha": commit}
        return self._send(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def _send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(content)}"'}
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if part and self.hub.honours_ranges:
            return self._send(206, content[int(part[1]) : int(part[2]) + 1], headers)
        self.hub.downloads += [name] * (self.command == "GET")
        return self._send(200, content, headers)

    def _refuse(self, code):
        self._send(404, b"{}", {"X-Error-Code": code})

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _hash(content):
    return hashlib.sha1(content).hexdigest()
