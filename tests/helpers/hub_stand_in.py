"""A small Hub on this machine. It lists data sets' files and, like some mirrors, no model's."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).strip("/")
        self.server.asked.append(f"{self.command} {path}")
        if path.endswith(self.server.failing):
            return self.reply(403, b"")
        if path.startswith("api/datasets/"):
            return self.describe(*path.removeprefix("api/").split("/"))
        repo, _, rest = path.partition("/resolve/")
        if not rest or not (self.server.root / repo).is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        file = self.server.root / repo / rest.partition("/")[2]
        if not file.is_file():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        tag = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            return self.reply(206, content[int(first) : int(last or len(content)) + 1], tag)
        return self.reply(200, content, tag)

    do_HEAD = do_POST = do_GET

    def describe(self, kind, owner, name, action="revision", _revision="", *inner):
        repo = self.server.root / kind / owner / name
        if not repo.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        found = [path for path in repo.rglob("*") if path.is_file()]
        answer = {"id": f"{owner}/{name}", "sha": COMMIT}
        answer["siblings"] = [{"rfilename": str(path.relative_to(repo))} for path in found]
        if action == "tree":
            is_deep = "recursive=true" in self.path.lower()
            found = repo.joinpath(*inner).glob("**/*" if is_deep else "*")
        elif action == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            found = [repo / path for path in parse_qs(body)["paths"] if (repo / path).exists()]
        if action in ("tree", "paths-info"):
            answer = [
                {"type": "file" if path.is_file() else "directory", "oid": COMMIT}
                | {"path": str(path.relative_to(repo)), "size": path.stat().st_size}
                for path in found
            ]
        return self.reply(200, json.dumps(answer).encode())

    def reply(self, status, content, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(content), "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.asked, server.failing = root, [], ()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
