"""Examples and answers for tests, and a server that answers as it is told."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gnusnode.inference.model.messages import ToolCall
from gnusnode.teaching.examples.example import assistant_message
from gnusnode.teaching.examples.files import parse_example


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
def local_server(handler, tls=None):
    """Its port."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def scripted_server(respond, owner="somebody", *, base="/v1", models=None, refuse=None, tls=None):
    """Its URL, and the (body, headers) that it got.

    `respond(text of the last message)` gives an error's status, a message, a whole response, or
    None to hang up. `models()` gives a status or a listing, and `refuse(body)` may give an error.
    """
    received = []
    listing = {"data": [{"id": "big", "owned_by": owner}, {"id": "small"}]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.path.partition("?")[0] == f"{base}/models"
            self.answer((models() if models else listing) if is_known else 404)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path.partition("?")[0] != f"{base}/chat/completions":
                return self.answer(404)
            self.headers["Path"] = self.path
            received.append((body, self.headers))
            if refuse and (error := refuse(body)):
                return self.reply(400, {"error": error})
            return self.answer(respond(body["messages"][-1]["content"]))

        def answer(self, given):
            match given:
                case int(status):
                    self.reply(status, {"error": {"message": "not now"}})
                case {"role": _} as message:
                    self.reply(200, {"choices": [{"message": message}]})
                case dict() | list():
                    self.reply(200, given)

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Retry-After", "0.001")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with local_server(Handler, tls) as port:
        yield f"http{'s' if tls else ''}://127.0.0.1:{port}{base}", received
