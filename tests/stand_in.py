"""As much of the wandb service as its real client needs, on loopback. It keeps all that arrives."""

import gzip
import json
import re
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

ENTITY = "lab"
API_KEY = "0123456789" * 4
HISTORY = "wandb-history.jsonl"


def environment(url):
    """Points every address that the client knows at `url`."""
    addresses = ["WANDB_BASE_URL", "WANDB_APP_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"]
    return dict.fromkeys(addresses, url) | {"WANDB_ERROR_REPORTING": "false"}


class Failure(Exception):
    def __init__(self, status, message):
        self.status = status
        self.message = message


@dataclass
class HeldRun:
    project: str
    id: str
    fields: dict = field(default_factory=dict)  # the latest value of each variable of UpsertBucket
    streams: dict = field(default_factory=lambda: defaultdict(list))
    files: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    state: str = "running"

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields.get("config", "{}")).items()}

    @property
    def history(self):
        return [json.loads(line) for line in self.streams[HISTORY]]

    def points(self, tag):
        return [(row["global_step"], row[tag]) for row in self.history if tag in row]

    def take(self, message):
        """A line at an offset that is taken is dropped, as a repeat."""
        for name, chunk in (message.get("files") or {}).items():
            if name == "wandb-summary.json":
                self.summary = json.loads(chunk["content"][-1])
            else:
                lines = self.streams[name]
                lines += chunk["content"][max(0, len(lines) - chunk["offset"]) :]
        if message.get("complete"):
            self.state = "failed" if message["exitcode"] else "finished"

    def node(self):
        return {
            "id": f"{self.project}/{self.id}",
            "name": self.id,
            "displayName": self.fields.get("displayName"),
            "sweepName": self.fields.get("sweep"),
            "state": self.state,
            "project": {"name": self.project, "entity": {"name": ENTITY}},
            "config": self.fields.get("config", "{}"),
            "tags": self.fields.get("tags", []),
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.streams[HISTORY]),
            "historyTail": json.dumps(self.streams[HISTORY][-1:]),
            "logLineCount": len(self.streams["output.log"]),
            "eventsLineCount": len(self.streams["wandb-events.jsonl"]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.runs = {}  # by project and id
        self.deleted = set()
        self.reports = []
        self.traffic = []  # the body of every request
        self.status = 200  # any other is the answer to every request
        self.forbidden = set()  # operations that are answered with 403
        self.sweep = None  # its file
        self.assignments = []  # what the sweep has yet to give to its agent

    @property
    def run(self):
        (only,) = self.runs.values()
        return only

    def delete(self, run):
        del self.runs[run.project, run.id]
        self.deleted.add(run.id)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that was killed hangs up
            super().handle_error(request, client_address)

    def answer(self, method, path, body):
        self.traffic.append(body)
        if self.status != 200:
            raise Failure(self.status, "the stand-in was told to fail")
        if path == "/graphql":
            return {"data": self.graphql(**json.loads(body))}
        if match := re.fullmatch(f"/files/{ENTITY}/(.+)/(.+)/file_stream", path):
            if "file_stream" in self.forbidden:
                raise Failure(403, "permission denied")
            self.runs[match.groups()].take(json.loads(body))
            return {"exitcode": None, "limits": {}}
        if method == "PUT":
            _, project, run_id, name = path.split("/", 3)
            self.runs[project, run_id].files[name] = body
            return {}
        raise Failure(404, path)

    def graphql(self, query, variables=None, **_):
        operation = re.search(r"(?:query|mutation) +(\w+)", query)[1]
        if operation in self.forbidden:
            raise Failure(403, "permission denied")
        given = {key: value for key, value in (variables or {}).items() if value is not None}
        return getattr(self, f"on_{operation}", lambda _: {})(given)

    def on_Viewer(self, given):
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}}

    on_GetViewer = on_GetDefaultEntity = on_Viewer

    def on_RunResumeStatus(self, given):
        run = self.runs.get((given["project"], given["name"]))
        return {"model": {"bucket": run and run.node()}}

    def on_UpsertBucket(self, given):
        project, run_id = given["id"].split("/") if "id" in given else (given["project"], given["name"])
        if run_id in self.deleted:
            raise Failure(409, f"run {run_id} was previously created and deleted; try a new run id")
        run = self.runs.setdefault((project, run_id), HeldRun(project, run_id))
        run.fields |= given
        return {"upsertBucket": {"bucket": run.node()}}

    def on_CreateRunFiles(self, given):
        place = f"{self.url}/{given['project']}/{given['run']}"
        files = [{"name": name, "uploadUrl": f"{place}/{quote(name)}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def on_Runs(self, given):
        nodes = [run.node() for run in self.runs.values() if run.project == given["project"]]
        if not nodes or given["entity"] != ENTITY:
            return {"project": None}
        first = int(given.get("cursor", 0))
        page = nodes[first : first + given["perPage"]]
        edges = [{"node": node, "cursor": str(number)} for number, node in enumerate(page, first + 1)]
        runs = {"edges": edges, "pageInfo": {"hasNextPage": first + len(page) < len(nodes)}}
        return {"project": {"runCount": len(nodes), "runs": runs}}

    def on_GetProjects(self, given):
        common = {"entityName": ENTITY, "createdAt": "", "isBenchmark": False, "user": None}
        edges = [{"node": common | {"id": project, "name": project}} for project in dict(self.runs.keys())]
        return {"models": {"edges": edges, "pageInfo": {"hasNextPage": False, "endCursor": None}}}

    def on_upsertView(self, given):
        self.reports.append(given)
        return {"upsertView": {"view": {"id": f"view{len(self.reports)}"}}}

    def on_SweepWithRuns(self, given):
        return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}

    def on_CreateAgent(self, given):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def on_Heartbeat(self, given):
        idle = given["runState"] == "{}"
        commands = [self.assignments.pop(0)] if idle and self.assignments else []
        return {"agentHeartbeat": {"commands": json.dumps(commands)}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status = 200
        try:
            with self.server.lock:
                answer = self.server.answer(self.command, unquote(self.path), body)
        except Failure as failure:
            status = failure.status
            answer = {"errors": [{"message": failure.message}]}
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving(home, monkeypatch):
    import wandb

    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        login = {"WANDB_MODE": "online", "WANDB_API_KEY": API_KEY, "HOME": home, "NETRC": home / "netrc"}
        for name, value in (environment(server.url) | login).items():
            monkeypatch.setenv(name, str(value))
        wandb.teardown()  # so that the client reads its settings anew
        try:
            yield server
        finally:
            server.status = 200
            wandb.teardown()
            server.shutdown()
