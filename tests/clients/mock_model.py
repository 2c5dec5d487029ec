"""A model API on loopback. In each turn it asks for one shell command, and then gives its answer.

It speaks Anthropic Messages, OpenAI Responses, OpenAI Chat Completions and Gemini's API, and refuses any key but its own.
"""

import json
import re
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "made-up-model-key-0123456789"
ANSWER = "MOCK_FINAL_ANSWER"
SHELL_TOOLS = ["Bash", "bash", "exec_command", "terminal", "run_terminal_command", "run_shell_command"]


class MockModel(ThreadingHTTPServer):
    def __init__(self, address=("127.0.0.1", 0), handler=None, context=None):
        super().__init__(address, handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        if context:
            self.secure(context)
        # Without one, it answers at once.
        self.command = "echo hello > proof.txt"
        # Whether it asks for the command again and again.
        self.loops = False
        self.keys = {KEY}
        # The arguments for cordon's own exec tool, if the model is to call that instead of the shell.
        self.exec = None
        # Takes a request's body, and returns the name and arguments of a tool to call instead, if any.
        self.choose = lambda _: None
        # Returns the status and headers of a failure to answer with, if any.
        self.fault = lambda: None
        # Takes the events of a final answer, and returns those to send.
        self.alter = lambda events: events
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def secure(self, context):
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = self.url.replace("http:", "https:")

    def handle_error(self, *_):
        """An agent that is killed drops its connections."""


def identifier(prefix):
    return prefix + uuid.uuid4().hex[:20]


def declared_tools(body):
    tools = list(body.get("tools") or [])
    for item in body.get("input") or []:
        tools += item.get("tools") or [] if isinstance(item, dict) else []
    for tool in tools:
        yield from tool.get("functionDeclarations", [])
        yield from tool.get("tools", []) if tool.get("type") == "namespace" else [tool.get("function", tool)]


def shell_call(body, command):
    """The name and arguments for the agent's own shell tool, or None if it declares none."""
    tools = {tool.get("name"): tool for tool in declared_tools(body)}
    for name in filter(tools.__contains__, SHELL_TOOLS):
        schema = tools[name].get("input_schema") or tools[name].get("parametersJsonSchema") or tools[name]["parameters"]
        fillers = {"boolean": False, "integer": 30, "number": 30}
        arguments = {key: fillers.get(str(schema["properties"][key].get("type")), "mock") for key in schema["required"]}
        return name, arguments | {"cmd" if "cmd" in schema["properties"] else "command": command}
    # Codex's default model has a tool that takes JavaScript, which a separate program runs.
    if tools.get("exec", {}).get("type") == "custom":
        return "exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}));"
    return None


def cordon_call(body, arguments):
    """The name and arguments for cordon's exec tool, however the client presents it."""
    for tool in declared_tools(body):
        if "cordon" in str(tool.get("name")) and tool["name"].endswith("_exec"):
            return tool["name"], arguments
    if any(tool.get("name") == "exec" and tool.get("type") == "custom" for tool in declared_tools(body)):
        return "exec", f"text(await tools.mcp__cordon__exec({json.dumps(arguments)}));"
    return None


def has_tool_result(items):
    for item in reversed(items):
        blocks = item["content"] if isinstance(item.get("content"), list) else []
        if item.get("role") == "tool" or str(item.get("type")).endswith("call_output"):
            return True
        if any(block.get("type") == "tool_result" for block in blocks):
            return True
        if any("functionResponse" in part for part in item.get("parts", [])):
            return True
        if item.get("role") in ["assistant", "model"]:
            break
    return False


def messages(body, call):
    message = {"id": identifier("msg_"), "type": "message", "role": "assistant", "model": body["model"], "content": []}
    if call:
        block = {"type": "tool_use", "id": identifier("toolu_"), "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": ANSWER}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {"type": "message_start", "message": message | {"usage": {"input_tokens": 100, "output_tokens": 0}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]


def responses(body, call):
    item = {"id": identifier("it_"), "status": "completed"}
    response = {"id": identifier("resp_"), "object": "response", "created_at": 1, "model": body["model"], "output": []}
    events = [{"type": "response.created", "response": response | {"status": "in_progress"}}]
    if call and isinstance(call[1], str):
        item |= {"type": "custom_tool_call", "call_id": identifier("call_"), "name": call[0], "input": call[1]}
    elif call:
        arguments = json.dumps(call[1])
        item |= {"type": "function_call", "call_id": identifier("call_"), "name": call[0], "arguments": arguments}
    else:
        content = [{"type": "output_text", "text": ANSWER, "annotations": []}]
        item |= {"type": "message", "role": "assistant", "content": content}
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0, "logprobs": []}
        events.append({"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}})
        events.append({"type": "response.output_text.delta", "delta": ANSWER} | place)
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    done = response | {"status": "completed", "output": [item], "usage": usage}
    events.append({"type": "response.output_item.done", "output_index": 0, "item": item})
    events.append({"type": "response.completed", "response": done})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def chat(body, call):
    delta = {"role": "assistant", "content": None if call else ANSWER}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        delta["tool_calls"] = [{"index": 0, "id": identifier("call_"), "type": "function", "function": function}]
    chunk = {"id": identifier("chatcmpl-"), "created": 1, "model": body["model"], "object": "chat.completion.chunk"}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    end = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
    if not body.get("stream"):
        return chunk | {"object": "chat.completion", "usage": usage, "choices": [end | {"message": delta}]}
    first = {"index": 0, "delta": delta, "finish_reason": None}
    return [chunk | {"choices": [first]}, chunk | {"choices": [end], "usage": usage}, "[DONE]"]


def gemini(_, call):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": ANSWER}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "totalTokenCount": 120}
    return [
        {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            "usageMetadata": usage,
        }
    ]


ROUTES = {
    "/v1/messages": messages,
    "/responses": responses,
    "/v1/chat/completions": chat,
    ":streamGenerateContent": gemini,
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, content, headers=None):
        """A list is sent as a stream of events."""
        kind, text = "application/json", json.dumps(content)
        if isinstance(content, list):
            kind, text = "text/event-stream", ""
            for event in content:
                text += f"event: {event['type']}\n" if "type" in event else ""
                text += f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length") or 0))
        path = self.path.split("?")[0]
        key = self.headers.get("x-api-key") or self.headers.get("x-goog-api-key")
        key = key or self.headers.get("authorization", "").removeprefix("Bearer ")
        if key not in self.server.keys:
            error = {"type": "authentication_error", "code": "invalid_api_key", "message": "invalid key"}
            return self.reply(401, {"type": "error", "error": error})
        if path.endswith("/v1/models"):
            model = {"id": "mock-model", "object": "model", "context_length": 2_000_000}
            return self.reply(200, {"object": "list", "models": [], "data": [model]})
        route = next((route for suffix, route in ROUTES.items() if path.endswith(suffix)), None)
        if self.command != "POST" or not route:
            return self.reply(404, {"error": {"message": "not found"}})
        if fault := self.server.fault():
            return self.reply(fault[0], {"type": "error", "error": {"type": "api_error", "message": "down"}}, fault[1])
        if self.headers.get("content-encoding") == "zstd":
            raw = subprocess.check_output(["zstd", "-d"], input=raw)
        body = json.loads(raw)
        # Gemini's API has the model in the path.
        self.server.requests.append({"model": path.split("/")[-1].split(":")[0]} | body)
        items = body.get("messages") or body.get("contents") or body["input"]
        # Grok asks for a summary after each turn.
        is_steered = "steer-" in json.dumps(items[-2:]) and not re.search(r"\bsteered[/-]", json.dumps(items))
        is_done = (has_tool_result(items) and not is_steered) or "dashboard line" in json.dumps(items[-1])
        call = cordon_call(body, self.server.exec) if self.server.exec else shell_call(body, self.server.command)
        is_done = (is_done and not self.server.loops) or not self.server.command
        call = None if is_done else self.server.choose(body) or call
        return self.reply(200, route(body, call) if call else self.server.alter(route(body, None)))

    do_GET = do_POST
