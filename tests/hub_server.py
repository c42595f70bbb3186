"""A mock Hugging Face Hub on the loopback interface, for use with the real client.

    with HubServer() as hub:
        subprocess.run([...], env=hub.build_env(tmp_path / "hf-home"))
        repo = hub.get_repo("tester/name")  # or hub.get_repo("tester/name", "dataset")
        assert repo.private and "config.json" in repo.get_files()

The client reads its settings on import, hence the subprocess. A new `hf_home` is an empty cache.
`load_dataset(repo)` also queries the dataset viewer, which is another host: set
`datasets.config.USE_PARQUET_EXPORT = False` first.
"""

import base64
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

USER = "tester"
TOKEN = "hf_loopback"
LFS_SUFFIXES = (".parquet", ".safetensors", ".bin")


class HubHttpError(Exception):
    """An error response, with its HTTP status and its `X-Error-Code`."""

    def __init__(self, status, code, message=None):
        self.status, self.code, self.message = status, code, message or code


@dataclass
class MockRepo:
    """An in-memory repository."""

    private: bool
    commits: dict = field(default_factory=dict)  # sha -> path -> bytes
    refs: dict = field(default_factory=dict)  # branch or tag -> sha

    def resolve_sha(self, revision="main"):
        """Return the commit hash of a branch, a tag or a hash."""
        sha = self.refs.get(revision, revision)
        if sha not in self.commits:
            raise HubHttpError(404, "RevisionNotFound")
        return sha

    def get_files(self, revision="main"):
        """Return the file contents at `revision`, by path."""
        return self.commits[self.resolve_sha(revision)]

    def commit(self, files, branch="main"):
        """Replace the whole content of `branch` with `files`, and return the commit hash."""
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = dict(files)
        self.refs[branch] = sha
        return sha


class LoopbackServer(ThreadingHTTPServer):
    """An HTTP server that listens on a free port for the duration of a `with` block."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class HubServer(LoopbackServer):
    """The mock Hub, with its repositories, its request log and its injected errors."""

    def __init__(self):
        super().__init__(_Handler)
        self.repos = {}  # (type, "owner/name") -> Repo
        self.lfs_objects = {}
        self.requests = []  # (method, path)
        self.injected_errors = {}  # (action in _ROUTES, "owner/name") -> (status, message)
        self.lock = threading.Lock()

    def build_env(self, hf_home, token=TOKEN):
        """Return the full environment of a client process, logged out if `token` is None."""
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))
        }
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(hf_home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
            **({"HF_TOKEN": token} if token else {}),
        }

    def get_repo(self, name, repo_type="model"):
        """Return the repository `name`, given as `owner/name`."""
        return self.repos[repo_type, name]

    def add_repo(self, name, repo_type="model", files=(), private=False):
        """Create a repository whose first commit contains `files`."""
        repo = self.repos[repo_type, name] = MockRepo(private)
        repo.commit(files)
        return repo

    def add_directory(self, name, directory):
        """Create a public model repository with the files of `directory`."""
        paths = (path for path in Path(directory).rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        return self.add_repo(name, files=files)


_NAME_PATTERN = r"(?P<name>[^/]+/[^/]+)"
_API_PATTERN = rf"/api/(?P<repo_type>model|dataset)s/{_NAME_PATTERN}"
_WEB_PATTERN = rf"(?:/(?P<repo_type>dataset)s)?/{_NAME_PATTERN}"
_REVISION_PATTERN = r"(?P<revision>[^/]+)"
_ROUTES = [
    ("GET", r"/api/whoami-v2", "whoami"),
    ("POST", r"/api/repos/create", "create"),
    ("POST", r"/api/validate-yaml", "accept"),
    ("PUT", r"/lfs/(?P<oid>\w+)", "store_lfs"),
    ("GET", rf"{_API_PATTERN}(?:/revision/{_REVISION_PATTERN})?", "info"),
    ("GET", rf"{_API_PATTERN}/tree/{_REVISION_PATTERN}(?:/(?P<path>.*))?", "tree"),
    ("GET", rf"{_API_PATTERN}/refs", "list_refs"),
    ("GET", rf"{_API_PATTERN}/commits/{_REVISION_PATTERN}", "last_commit"),
    ("GET", rf"{_API_PATTERN}/discussions", "discussions"),
    ("POST", rf"{_API_PATTERN}/paths-info/{_REVISION_PATTERN}", "paths_info"),
    ("POST", rf"{_API_PATTERN}/preupload/{_REVISION_PATTERN}", "preupload"),
    ("POST", rf"{_API_PATTERN}/commit/{_REVISION_PATTERN}", "commit"),
    ("POST", rf"{_API_PATTERN}/branch/{_REVISION_PATTERN}", "branch"),
    ("POST", rf"{_API_PATTERN}/tag/{_REVISION_PATTERN}", "tag"),
    ("POST", rf"{_WEB_PATTERN}\.git/info/lfs/objects/batch", "lfs_batch"),
    ("GET", rf"{_WEB_PATTERN}/resolve/{_REVISION_PATTERN}/(?P<path>.+)", "resolve"),
]
_AUTHENTICATED_ACTIONS = {"whoami", "create", "preupload", "commit", "branch", "tag", "lfs_batch"}


class _Handler(BaseHTTPRequestHandler):
    """Dispatch each request to the method that `_ROUTES` names for its Hub endpoint."""

    def log_message(self, *arguments):
        pass

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.status, self.response_headers = 200, {}
        try:
            with self.server.lock:
                response = self.dispatch_request()
        except HubHttpError as http_error:
            self.status, self.response_headers = (
                http_error.status,
                {"X-Error-Code": http_error.code},
            )
            response = {"error": http_error.message}
            self.response_headers["X-Error-Message"] = http_error.message  # HEAD has no body
        if not isinstance(response, bytes):
            response = json.dumps(response).encode()
            self.response_headers["Content-Type"] = "application/json"
        self.send_response(self.status)
        for key, value in {**self.response_headers, "Content-Length": len(response)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def dispatch_request(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        is_authenticated = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        for method, pattern, action in _ROUTES:
            match = re.fullmatch(pattern, path)
            if not match or method != self.command.replace("HEAD", "GET"):
                continue
            if action in _AUTHENTICATED_ACTIONS and not is_authenticated:
                raise HubHttpError(401, "Unauthorized")
            arguments = {key: unquote(value) for key, value in match.groupdict().items() if value}
            if "name" in arguments:
                self.repo_type, self.name = (
                    arguments.pop("repo_type", "model"),
                    arguments.pop("name"),
                )
                self.repo = self.server.repos.get((self.repo_type, self.name))
                if self.repo is None or (self.repo.private and not is_authenticated):
                    raise HubHttpError(404, "RepoNotFound")
                if injected_error := self.server.injected_errors.get((action, self.name)):
                    raise HubHttpError(injected_error[0], "Injected", injected_error[1])
            return getattr(self, action)(**arguments)
        raise HubHttpError(404, "NoSuchRoute")

    def get_repo_url(self):
        return f"{self.server.url}/{'datasets/' if self.repo_type == 'dataset' else ''}{self.name}"

    def whoami(self):
        return {
            "type": "user",
            "name": USER,
            "orgs": [],
            "auth": {"accessToken": {"role": "write"}},
        }

    def accept(self):
        return {}

    def create(self):
        request = json.loads(self.body)
        self.repo_type = request.get("type") or "model"
        self.name = f"{request.get('organization') or USER}/{request['name']}"
        if (self.repo_type, self.name) in self.server.repos:
            self.status = 409
        else:
            private = request.get("visibility") == "private" or bool(request.get("private"))
            self.server.add_repo(self.name, self.repo_type, private=private)
        return {"url": self.get_repo_url()}

    def info(self, revision="main"):
        return {
            "id": self.name,
            "sha": self.repo.resolve_sha(revision),
            "private": self.repo.private,
            "siblings": [{"rfilename": path} for path in self.repo.get_files(revision)],
        }

    def list_entries(self, revision):
        entries = {}
        for path, content in self.repo.get_files(revision).items():
            oid = hashlib.sha1(content).hexdigest()
            entries[path] = {"type": "file", "path": path, "size": len(content), "oid": oid}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "size": 0, "oid": oid}
        return entries

    def tree(self, revision, path=""):
        entries = self.list_entries(revision)
        if path and path not in entries:
            raise HubHttpError(404, "EntryNotFound")
        recursive = "recursive=true" in self.path.lower()
        prefix = f"{path}/" if path else ""
        return [
            entry
            for name, entry in entries.items()
            if name.startswith(prefix) and (recursive or "/" not in name.removeprefix(prefix))
        ]

    def paths_info(self, revision):
        paths = parse_qs(self.body.decode()).get("paths", [])
        return [entry for path, entry in self.list_entries(revision).items() if path in paths]

    def list_refs(self):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha}
            for name, sha in self.repo.refs.items()
        ]
        return {"branches": branches, "tags": [], "converts": []}

    def last_commit(self, revision):
        details = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [{"id": self.repo.resolve_sha(revision), **details}]

    def discussions(self):
        return {"discussions": [], "count": 0, "start": 0}

    def resolve(self, revision, path):
        content = self.repo.get_files(revision).get(path)
        self.response_headers["X-Repo-Commit"] = self.repo.resolve_sha(revision)
        if content is None:
            self.status, self.response_headers["X-Error-Code"] = 404, "EntryNotFound"
            return b""
        self.response_headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = (
                int(byte_range[1]),
                min(int(byte_range[2] or len(content)) + 1, len(content)),
            )
            self.status = 206
            self.response_headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            return content[start:stop]
        return content

    def preupload(self, revision):
        return {
            "files": [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["path"].endswith(LFS_SUFFIXES) else "regular",
                    "shouldIgnore": False,
                }
                for file in json.loads(self.body)["files"]
            ]
        }

    def lfs_batch(self):
        return {
            "objects": [
                {**item, "actions": {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}}
                for item in json.loads(self.body)["objects"]
            ]
        }

    def store_lfs(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HubHttpError(400, "WrongChecksum")
        self.server.lfs_objects[oid] = self.body
        return {}

    def commit(self, revision):
        files = dict(self.repo.get_files(revision))
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.lfs_objects[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        sha = self.repo.commit(files, revision)
        return {"commitUrl": f"{self.get_repo_url()}/commit/{sha}", "commitOid": sha}

    def branch(self, revision):
        start = json.loads(self.body or "{}").get("startingPoint", "main")
        return self.add_ref(revision, start)

    def tag(self, revision):
        return self.add_ref(json.loads(self.body)["tag"], revision)

    def add_ref(self, name, revision):
        if name in self.repo.refs:
            raise HubHttpError(409, "RefExists")
        self.repo.refs[name] = self.repo.resolve_sha(revision)
        return {}
