"""A private repository on a Hugging Face hub server on loopback."""

import base64
import hashlib
import http.server
import json
import urllib.parse

TOKEN = "hf_test"
REPO_ID = "owner/model"


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {"0" * 40: {}}, {"main": "0" * 40}
        self.downloaded_names, self.request_count = [], 0

    def commit_files(self, files, branch="main"):
        commit_hash = f"{len(self.commits):040x}"
        self.commits[commit_hash] = self.commits[self.branches.get(branch, "0" * 40)] | files
        self.branches[branch] = commit_hash
        return commit_hash


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_request(self):
        self.server.request_count += 1
        path = urllib.parse.unquote(self.path.partition("?")[0])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action, revision, name = [*path.partition(f"{REPO_ID}/")[2].split("/", 2), "", ""][:3]
        if path == "/api/validate-yaml":
            self.send_body({})
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.send_body(b"", 401, X_Error_Code="RepoNotFound")
        elif self.command == "POST":
            self.handle_upload(action, revision, body)
        else:
            self.handle_download(action, self.server.branches.get(revision or "main", revision), name)

    def handle_upload(self, action, revision, body):
        repo_url = f"{self.server.url}/{REPO_ID}"
        if action == "preupload":
            files = json.loads(body)["files"]
            self.send_body({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif action == "commit":
            values = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
            files = {value["path"]: base64.b64decode(value["content"]) for value in values}
            commit_hash = self.server.commit_files(files, revision)
            self.send_body({"commitUrl": f"{repo_url}/commit/{commit_hash}", "commitOid": commit_hash})
        else:
            self.send_body({"url": repo_url})

    def handle_download(self, action, commit_hash, name):
        if (files := self.server.commits.get(commit_hash)) is None:
            self.send_body(b"", 404, X_Error_Code="RevisionNotFound")
        elif action == "tree" and not name:
            entries = [(key, len(data), hashlib.sha1(data).hexdigest()) for key, data in files.items()]
            self.send_body([{"type": "file", "path": key, "size": size, "oid": oid} for key, size, oid in entries])
        elif action in ("", "revision"):
            self.send_body({"id": REPO_ID, "sha": commit_hash, "siblings": [{"rfilename": key} for key in files]})
        elif action == "resolve" and name in files:
            self.server.downloaded_names += [name] if self.command == "GET" else []
            self.send_body(files[name], X_Repo_Commit=commit_hash, ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        else:
            self.send_body(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit_hash)

    do_GET = do_HEAD = do_POST = handle_request
