"""A loopback mock of W&B's service that fails or hangs, at once or partway through a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class BrokenService(ThreadingHTTPServer):
    """With `last_step`, it first resumes a run of which it has the rows up to that step."""

    daemon_threads = True

    def __init__(self, hangs, last_step=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hangs, self.last_step = hangs, last_step
        self.requests = []
        self.closed = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def get_received_steps(self):
        files = [request.get("files", {}) for request in self.requests]
        lines = [
            line for f in files for line in f.get("wandb-history.jsonl", {}).get("content", [])
        ]
        return sorted({row["step"] for row in map(json.loads, lines) if "step" in row})

    def make_reply(self, request):
        """The reply to a request, or None for one that meets the outage."""
        query = request.get("query", "")
        if self.last_step is None:
            return None
        if "RunResumeStatus" in query:
            row = json.dumps({"_step": self.last_step})
            bucket = {
                "id": "1",
                "name": request["variables"]["name"],
                "summaryMetrics": row,
                "historyTail": json.dumps([row]),
                "historyLineCount": 2,
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"data": {"model": {"bucket": bucket}}}
        if "upsertBucket" in query:
            project = {"name": "tests", "entity": {"name": "team"}}
            bucket = {"id": "1", "name": request["variables"].get("name") or "", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        return None if request.get("complete") else {"data": {}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        zipped = self.headers["Content-Encoding"] == "gzip"
        request = json.loads(gzip.decompress(body) if zipped else body)
        self.server.requests.append(request)
        answer = self.server.make_reply(request)
        if answer is None and self.server.hangs:
            self.server.closed.wait()
            return
        reply = json.dumps(answer).encode()
        self.send_response(503 if answer is None else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass
