"""Stand-ins for what a test machine lacks: the Hub, a chat service, and nvidia-smi."""

import hashlib
import json
from base64 import b64decode
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"

LEGEND = "\nLegend:\n\n  X    = Self\n  NV#  = Connection traversing a bonded set of # NVLinks\n"


def topology(num_gpus, link):
    names = [f"GPU{n}" for n in range(num_gpus)]
    rows = ["\t".join([name, *(" X " if other == name else link for other in names), "0-47"]) for name in names]
    return "\n".join(["\t\x1b[4m" + "\t".join(names) + "\tCPU Affinity\x1b[0m", *rows, LEGEND])


def nvidia_smi(folder, name, num_gpus, link="NV18"):
    """Returns a folder to put on PATH."""
    folder.mkdir(exist_ok=True)
    (folder / "topo").write_text(topology(num_gpus, link))
    (folder / "names").write_text(f"{name}\n" * num_gpus)
    script = folder / "nvidia-smi"
    script.write_text(f'#!/bin/sh\nif [ "$1" = topo ]; then cat "{folder}/topo"; else cat "{folder}/names"; fi\n')
    script.chmod(0o755)
    return folder


def webhook(status=200):
    class Handler(BaseHTTPRequestHandler):
        posts = []  # noqa: RUF012

        def do_POST(self):
            self.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"path": self.path})
            self.send_response(status)
            self.end_headers()

    return Handler


def hub(repos, status=404):
    """Serves folders by Hub id, or `datasets/ID`, to the real client, and answers the rest with `status`."""

    class Handler(BaseHTTPRequestHandler):
        requests = []  # noqa: RUF012

        def do_GET(self):
            path = urlsplit(self.path).path
            self.requests.append((self.command, path))
            for repo, folder in repos.items():
                files = {file.name: file for file in folder.iterdir()}
                api = f"/api/{repo}" if repo.startswith("datasets/") else f"/api/models/{repo}"
                if path.startswith(f"{api}/tree/"):
                    tree = [
                        {"type": "file", "path": n, "size": f.stat().st_size, "oid": oid(f)} for n, f in files.items()
                    ]
                    return self.answer(200, json.dumps(tree).encode())
                if path.startswith(api):
                    info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                    return self.answer(200, json.dumps(info).encode())
                if path.startswith(f"/{repo}/resolve/") and (file := files.get(path.rpartition("/")[2])):
                    return self.answer(200, file.read_bytes(), {"ETag": f'"{oid(file)}"', "X-Repo-Commit": COMMIT})
            return self.answer(status, b"{}")

        do_HEAD = do_GET

        def answer(self, code, body, headers=None):
            self.send_response(code)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler


def oid(file):
    return hashlib.sha1(str(file).encode()).hexdigest()


def writable_hub():
    """One model repo that takes the real client's commits, large files by LFS. `refusing` is a status for all."""

    class Handler(hub({})):
        refusing, private, created, blobs, commits, tags = None, True, {}, {}, [], {}

        def do_GET(self):
            tags = [{"name": name, "ref": f"refs/tags/{name}", "targetCommit": COMMIT} for name in self.tags]
            refs = {"branches": [], "converts": [], "tags": tags}
            found = refs if "/refs" in self.path else {"id": "team/model", "private": self.private}
            self.answer(self.refusing or 200, json.dumps(found).encode())

        def do_POST(self):
            path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length") or 0))
            self.requests.append((self.command, path))
            if self.refusing:
                return self.answer(self.refusing, b'{"error": "not now"}')
            return self.answer(200, json.dumps(self.take(path, body) or {}).encode())

        do_PUT = do_DELETE = do_POST

        def take(self, path, body):
            url, last = f"http://{self.headers['Host']}", path.rpartition("/")[2]
            if self.command == "PUT":
                self.blobs[last] = body
            elif self.command == "DELETE":
                self.tags.pop(last, None)
            elif last == "create":
                self.created.update(json.loads(body))
                return {"url": f"{url}/team/model"}
            elif "/preupload/" in path:
                names = [each["path"] for each in json.loads(body)["files"]]
                modes = {name: "lfs" if name.endswith("tensors") else "regular" for name in names}
                return {"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]}
            elif last == "batch":
                objects = json.loads(body)["objects"]
                return {"objects": [o | {"actions": {"upload": {"href": f"{url}/blob/{o['oid']}"}}} for o in objects]}
            elif "/commit/" in path:
                entries = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"]
                self.commits.append(
                    {e["path"]: self.blobs[e["oid"]] if "oid" in e else b64decode(e["content"]) for e in entries}
                )
                return {"commitUrl": f"{url}/team/model/commit/1", "commitOid": f"{len(self.commits) - 1:040}"}
            elif "/tag/" in path:
                self.tags[json.loads(body)["tag"]] = self.commits[int(last)]
            return None

    return Handler


class ModalDict(dict):
    def put(self, key, value, *, skip_if_exists=False):
        if skip_if_exists:
            return self.setdefault(key, value) is value
        self[key] = value
        return True
