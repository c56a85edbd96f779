"""Examples and answers for tests, and a server that answers as it is told."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gnusnode.examples.example import assistant_message
from gnusnode.examples.reader import parse_example
from gnusnode.model.messages import ToolCall


def chat(user, /, system=None, **more):
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": [*first, {"role": "user", "content": user}], **more}


def saying(content):
    return assistant_message(content if isinstance(content, str) else json.dumps(content))


def calling(*pairs, **arguments_by_tool):
    calls = [*pairs, *arguments_by_tool.items()]
    return assistant_message("", [ToolCall("", name, json.dumps(given)) for name, given in calls])


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def json_format(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}


def example(user, answer=None, **more):
    return parse_example({"request": chat(user, **more), "answer": answer}, where=f"<{user}>")


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@contextmanager
def scripted_server(respond, owner="somebody"):
    """Its URL, and the (body, headers) that it got.

    `respond(text of the last message)` gives an error's status, a message, or a whole response.
    """
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "big", "owned_by": owner}, {"id": "small"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.append((body, self.headers))
            match respond(body["messages"][-1]["content"]):
                case int(status):
                    self.reply(status, {"error": {"message": "not now"}})
                case {"role": _} as message:
                    self.reply(200, {"choices": [{"message": message}]})
                case response:
                    self.reply(200, response)

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", received
        finally:
            server.shutdown()
