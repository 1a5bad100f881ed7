"""A mock chat completions endpoint on loopback, with scripted responses and failures."""

import json
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()  # sends no response until the server closes


@dataclass
class ErrorResponse:
    status: int
    error: dict


def make_completion_response(text, finish_reason="stop", tokens=3):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}}


def make_logprobs_response(**probabilities):
    top_logprobs = [{"token": token, "logprob": math.log(probability)} for token, probability in probabilities.items()]
    body = make_completion_response(top_logprobs[0]["token"], "length", 1)
    body["choices"][0]["logprobs"] = {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]}
    return body


def get_request_text(request):
    return "\n".join(message["content"] for message in request["messages"])


def make_agent_overrides(endpoint, key, name="remote"):
    """Return the overrides that point the agent at `key` to `endpoint`, with no backoff between retries."""
    options = f"+{key}.options={{retries:1,backoff_seconds:0}}"
    return [f"{key}.model={name}", f"{key}.base_url={endpoint.url}", options]


class MockEndpoint(ThreadingHTTPServer):
    """`answer(request)` returns a body, a status, `(status, headers)`, an `ErrorResponse` or `HANG`."""

    request_queue_size = 128

    def __init__(self, answer, delay=0):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.answer, self.delay = answer, delay
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.keys = [], set()
        self.active_count = self.max_active_count = 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    @classmethod
    def from_responses(cls, *responses):
        """Serve `responses` in order, and then repeat the last one."""
        remaining = list(responses)
        return cls(lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0])

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, key = self.server, self.headers["Authorization"]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.keys.add(key)
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
            answer = server.answer(request)
        time.sleep(server.delay)
        with server.lock:
            server.active_count -= 1
        if answer is HANG:
            server.closing.wait()
            return
        status, headers = 200, {}
        if isinstance(answer, int):
            status = answer
        elif isinstance(answer, tuple):
            status, headers = answer
        body = answer if status == 200 else {"error": {"message": f"No, {key}"}}  # real endpoints quote the key too
        if isinstance(answer, ErrorResponse):
            status, body = answer.status, {"error": answer.error}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json", "Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
