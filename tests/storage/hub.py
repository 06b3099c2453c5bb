"""A stand-in for the Hugging Face Hub, on loopback."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import socket
import threading
import urllib.parse

import huggingface_hub
from huggingface_hub import constants


def commit_of(repository, revision):
    return hashlib.sha1(f"{repository} {revision}".encode()).hexdigest()


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        # By (repository, revision), each file's content; and by repository, (author, title, parent) of pull requests.
        self.files, self.pull_requests = {}, {}
        self.created, self.requests, self.status = [], [], None


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def _answer(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        if hub.status:
            return self._send({}, hub.status)
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self._file(*map(urllib.parse.unquote, match.groups()))
        if path == "/api/repos/create":
            hub.created.append(json.loads(body))
            return self._send({"url": f"{constants.ENDPOINT}/me/shapes"})
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/(commits|discussions|preupload|commit)/?(.*)", path):
            return self._send(getattr(self, f"_{match[2]}")(match[1], urllib.parse.unquote(match[3]), body))
        return self._send({}, 200 if path == "/api/validate-yaml" else 404)

    do_GET = do_HEAD = do_POST = _answer

    def _file(self, repository, revision, name):
        for key, files in self.server.files.items():
            if key[0] == repository and revision in (key[1], commit_of(*key)):
                if name not in files:
                    return self._send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit_of(*key))
                return self._send(
                    files[name], ETag=hashlib.sha1(files[name]).hexdigest(), X_Repo_Commit=commit_of(*key)
                )
        return self._send({}, 404, X_Error_Code="RevisionNotFound")

    def _commits(self, repository, revision, _):
        parents = [self.server.pull_requests[repository][int(revision[-1])][2]] if "refs/pr" in revision else []
        about = {"authors": [], "date": "2024-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [about | {"id": commit_of(repository, own)} for own in (revision, *parents)]

    def _discussions(self, repository, *_):
        about = {"status": "open", "isPullRequest": True, "createdAt": "2024-01-01T00:00:00.000Z"}
        about["repo"] = {"name": repository, "type": "model"}
        offers = [
            about | {"num": number, "author": {"name": author}, "title": title}
            for number, (author, title, _) in enumerate(self.server.pull_requests.get(repository, []))
        ]
        return {"discussions": offers, "count": len(offers), "start": 0}

    def _preupload(self, _, __, body):
        return {"files": [own | {"uploadMode": "regular", "shouldIgnore": False} for own in json.loads(body)["files"]]}

    def _commit(self, repository, revision, body):
        entries = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
        self.server.files[repository, revision] = {own["path"]: base64.b64decode(own["content"]) for own in entries}
        commit = commit_of(repository, revision)
        return {"commitUrl": f"{constants.ENDPOINT}/{repository}/commit/{commit}", "commitOid": commit}


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """Points the Hub's client at a new stand-in and an empty cache. It can reach no other address."""
    look_up = socket.getaddrinfo
    with Hub() as hub:

        def only_the_stand_in(host, port, *arguments, **options):
            assert (host, port) == hub.server_address
            return look_up(host, port, *arguments, **options)

        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"HF_TOKEN": "stand-in", "no_proxy": "127.0.0.1", "XDG_CACHE_HOME": str(cache)}.items():
            monkeypatch.setenv(name, value)
        huggingface_hub.close_session()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
