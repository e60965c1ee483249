"""Each failure of the Hugging Face Hub is reported with its cause, against a loopback server."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# By repository name: the status and X-Error-Code header that the server returns.
RESPONSES = {
    "gated": (403, "GatedRepo"),
    "missing": (404, "RepoNotFound"),
    "limited": (429, ""),
    "down": (503, ""),
    "incomplete": (404, "EntryNotFound"),
}
# The library reads HF_ENDPOINT on import, so the requests are made in a new process.
PROGRAM = """
import json, sys, time
from gptlab.data.hub import find_file
from gptlab.errors import GptlabError

time.sleep = lambda seconds: None  # the library's backoff
for name in sys.argv[1:]:
    try:
        print(json.dumps(find_file(f"owner/{name}", "config.json")))
    except GptlabError as error:
        print(json.dumps(str(error)))
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, error_code = RESPONSES[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_each_failure_names_its_cause_and_an_absent_file_is_none_even_offline(tmp_path):
    def find_files(*names, **variables):
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        output = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, *names], env=inherited | environment | variables
        )
        return list(map(json.loads, output.splitlines()))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        gated, missing, limited, down, incomplete = find_files(*RESPONSES)
        server.shutdown()
    assert "init_from=owner/gated" in gated and "is gated" in gated
    assert "no such repository" in missing
    assert "rate limit" in limited
    assert "unavailable (HTTP 503)" in down
    assert incomplete is None

    uncached, incomplete = find_files("down", "incomplete", HF_HUB_OFFLINE="1")
    assert "offline mode" in uncached
    assert incomplete is None
