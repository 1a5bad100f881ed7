"""A fake W&B server on the loopback interface, for tests that drive the real client.

    with WandbServer() as server:
        subprocess.run(command, env=os.environ | server.get_environment(tmp_path))
        (run,) = server.runs.values()

The client caches its address and login per process, so run it in a child process.
The responses follow the queries of the installed client; they are not recorded from W&B's service.
"""

import gzip
import json
import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

API_KEY = "0" * 40
ENTITY = "researcher"


@dataclass
class Run:
    id: str
    project: str
    group: str | None = None
    name: str | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)

    @property
    def history(self) -> list[dict]:
        return [json.loads(line) for line in self.lines]


@dataclass
class View:
    id: str
    entity: str
    project: str
    name: str
    display_name: str
    spec: dict


class GraphQLError(Exception):
    """Becomes a GraphQL error in the response."""


class WandbServer:
    """`runs` and `views` store what it received, by id. `stop()` simulates an outage, and `start()` ends it."""

    def __init__(self):
        self.runs: dict[str, Run] = {}
        self.views: dict[str, View] = {}
        self.projects: set[tuple[str, str]] = set()
        self.unknown_operations: list[str] = []  # operations that are not implemented
        self.denied_operations: set[str] = set()  # a test adds operations here to deny them
        self.port = 0
        self.changed = threading.Condition()
        self.connections: set[socket.socket] = set()
        self._http: ThreadingHTTPServer | None = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def get_environment(self, directory: Path) -> dict[str, str]:
        """Return variables that log a client in to this server, with its settings and caches under `directory`."""
        directories = {
            f"WANDB_{kind}_DIR": str(directory / f"wandb-{kind.lower()}")
            for kind in ("CONFIG", "CACHE", "DATA", "ARTIFACT")
        }
        return directories | {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": API_KEY,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1",  # whole seconds; by default rows wait 15
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        """Listen, on the same port as before if it was stopped."""
        self._http = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self._http.wandb_server = self
        self.port = self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        """Refuse new connections and close open ones."""
        if self._http:
            self._http.shutdown()
            self._http.server_close()
            self._http = None
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def wait_until(self, condition, timeout_seconds: float = 60):
        """Block until `condition()` is true, such as `lambda: any(r.history for r in runs.values())`."""
        with self.changed:
            assert self.changed.wait_for(condition, timeout_seconds), "timed out waiting for the W&B client"

    def handle_graphql(self, query: str, variables: dict) -> dict:
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        try:
            return {"data": self._execute_operation(operation, variables)}
        except GraphQLError as error:
            return {"data": None, "errors": [{"message": str(error)}]}

    def _execute_operation(self, operation: str, variables: dict) -> dict:
        if operation in self.denied_operations:
            raise GraphQLError("permission denied")
        match operation:
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                names = {"entity": ENTITY, "username": ENTITY}
                return {"viewer": {"id": "viewer", "flags": "{}", "teams": {"edges": []}, **names}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "ProjectAcceptsSummaryDelta":
                return {"project": {"acceptsSummaryDelta": False}}
            case "XXHashDigestsEnabled" | "OrganizationCoreWeaveOrganizationID":
                return {"entity": {"xxhashDigestsEnabled": False, "organization": None}}
            case "CreateProject":
                self.projects.add((variables["input"]["entityName"], variables["input"]["name"]))
                return {"result": {"inserted": True}}
            case "UpsertBucket":
                return self._upsert_run(variables)
            case "RunResumeStatus":
                return self._get_resume_status(variables)
            case "CreateRunFiles":
                base = f"{self.url}/upload/{variables['run']}"
                files = [{"name": name, "uploadUrl": f"{base}/{name}"} for name in variables["files"]]
                return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
            case "MarkRunFilesUploaded":
                return {"markRunFilesUploaded": {"success": True}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":
                # An artifact that is already committed needs no upload; a table also arrives as a run file.
                artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "View":
                return self._find_view(variables)
            case "UpsertView2":
                return self._upsert_view(variables)
        self.unknown_operations.append(operation)
        raise GraphQLError(f"the fake server does not implement {operation}")

    def _upsert_run(self, variables: dict) -> dict:
        run_id = variables.get("name") or variables["id"]
        inserted = run_id not in self.runs
        run = self.runs.setdefault(run_id, Run(run_id, variables.get("project") or "uncategorized"))
        run.group = variables.get("groupName") or run.group
        run.name = variables.get("displayName") or run.name
        if variables.get("config"):
            config = json.loads(variables["config"])
            run.config = {key: entry["value"] for key, entry in config.items() if key != "_wandb"}
        self.projects.add((ENTITY, run.project))
        bucket = {"id": run.id, "name": run.id, "displayName": run.name, "historyLineCount": len(run.lines)}
        return {"upsertBucket": {"bucket": bucket | {"project": _build_project(run.project)}, "inserted": inserted}}

    def _get_resume_status(self, variables: dict) -> dict:
        bucket = None
        if run := self.runs.get(variables["name"]):
            bucket = {
                "id": run.id,
                "name": run.id,
                "displayName": run.name,
                "config": json.dumps({key: {"value": value} for key, value in run.config.items()}),
                "summaryMetrics": json.dumps(run.summary),
                "historyLineCount": len(run.lines),
                "historyTail": json.dumps(run.lines[-1:]),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "wandbConfig": '{"t": 1}',
            }
        return {"model": _build_project(variables["project"]) | {"bucket": bucket}}

    def _find_view(self, variables: dict) -> dict:
        project_key = (variables["entityName"], variables["name"])
        if project_key not in self.projects:
            return {"project": None}
        edges = [
            {"node": {"id": view.id, "displayName": view.display_name, "spec": json.dumps(view.spec)}}
            for view in self.views.values()
            if (view.entity, view.project) == project_key and view.name == variables["viewName"]
        ]
        return {"project": {"allViews": {"edges": edges}}}

    def _upsert_view(self, variables: dict) -> dict:
        """Without an id, always create a view, so that tests detect duplicates."""
        project_key = (variables["entityName"], variables["projectName"])
        if project_key not in self.projects:
            raise GraphQLError("project not found")
        view_id = variables.get("id") or f"view-{len(self.views)}"
        inserted = view_id not in self.views
        spec = json.loads(variables["spec"])
        self.views[view_id] = View(view_id, *project_key, variables["name"], variables["displayName"], spec)
        return {"upsertView": {"view": {"id": view_id, "name": variables["name"]}, "inserted": inserted}}

    def handle_file_stream(self, run_id: str, message: dict):
        run, files = self.runs[run_id], message.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            start = history["offset"]  # a retry sends the same lines again
            run.lines[start : start + len(history["content"])] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if message.get("complete"):
            run.exit_code = message.get("exitcode", 0)


def _build_project(name: str) -> dict:
    return {"id": name, "name": name, "entity": {"id": ENTITY, "name": ENTITY}}


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        connections = self.server.wandb_server.connections
        connections.add(self.connection)
        with suppress(OSError):  # closed by stop()
            super().handle()
        connections.discard(self.connection)

    def do_POST(self):
        wandb_server, body = self.server.wandb_server, self._read_body()
        parts = [unquote(part) for part in self.path.strip("/").split("/")]
        status, response = 200, {}
        with wandb_server.changed:
            match parts:
                case ["graphql"]:
                    request = json.loads(body)
                    response = wandb_server.handle_graphql(request["query"], request.get("variables") or {})
                case ["files", _, _, run_id, "file_stream"]:
                    wandb_server.handle_file_stream(run_id, json.loads(body))
                case ["upload", run_id, *name]:
                    wandb_server.runs[run_id].files["/".join(name)] = body
                case _:
                    status = 404
            wandb_server.changed.notify_all()
        payload = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_PUT = do_POST

    def _read_body(self) -> bytes:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def log_message(self, *_):
        """Suppress the request log."""
