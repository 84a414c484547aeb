"""A real router in front of a worker that says what a test tells it to, for replies that no tiny model gives."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.servers import Forked, Service
from support.waiting import eventually
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, GenerateRequest, Token, frame
from transom.proto.workers import WorkerInfo
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.loading.tokenizer import load_tokenizer

TOOLS_TEMPLATE = (
    "{% if tools %}Write calls as JSON in <tool_call> tags. Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}{{ '\\n' }}"
    "{% endfor %}{{ mood }}assistant:"
)

_NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
_TRIP = '<tool_call>{"name": "Trip", "arguments": {"to": "</tool_call> Łódź"}}</tool_call>'
# Scripts in the Hermes format, each with the content and the calls that a client should get.
HERMES_REPLIES = [
    ("Just text <tool \n", "Just text <tool \n", []),
    (f"Let me see.\n{_NOW}\n{_TRIP}\n", "Let me see.", [("now", "{}"), ("Trip", '{"to": "</tool_call> Łódź"}')]),
    (_NOW.removesuffix("</tool_call>"), None, [("now", "{}")]),
    ("<tool_call>{broken}</tool_call>", "<tool_call>{broken}</tool_call>", []),
]


class Handler(BaseHTTPRequestHandler):
    """Plays a generation worker: any GET is its /info, and any POST its /generate."""

    def do_GET(self):
        self._answer(self.server.encoded_info)

    def do_POST(self):
        request = decode(self.rfile.read(int(self.headers["Content-Length"])), GenerateRequest)
        self.server.requests.append(request)
        self.server.may_answer.wait()
        tokenizer = self.server.tokenizer
        script = [*tokenizer.encode(self.server.script, add_special_tokens=False), tokenizer.eos_token_id]
        *ids, last = script[: request.max_tokens]
        outputs = [Token(id=token, logprob=0.0, reused_tokens=self.server.reused_tokens) for token in ids]
        if self.server.fails:
            outputs.append(Failure(reason="broken"))
        else:
            finish = "stop" if last == tokenizer.eos_token_id else "length"
            outputs.append(Token(id=last, logprob=0.0, finish=finish))
        self._answer(b"".join(map(frame, outputs)))

    def _answer(self, body):
        self.send_response_only(200)
        self.send_header("Content-Length", len(body))
        with suppress(ConnectionError):  # The router hangs up when its client does.
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def scripted_service(model, *options, api_key="none", capabilities=()):
    """Start a router for `model` with one scripted worker, which is `service.worker`.

    Set its `script` to the text of the reply, and `fails` to end that in a failure. `requests` has what it was sent.
    It reports `reused_tokens` as cached, and is silent while the event `may_answer` is cleared.
    """
    folder = find_checkpoint(model, None).folder
    identity = read_spec(folder).identity()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as worker:
        info = WorkerInfo(
            role="generation", address=b"", max_model_len=999, transfer_all_blocks=False, model=identity, transport={}
        )
        info = info.model_copy(update={"capabilities": capabilities})
        # The router probes all the time, and msgpack's buffer of 256 KiB would count in other tests' peaks of memory.
        worker.encoded_info = encode(info)
        worker.tokenizer = load_tokenizer(folder)
        worker.requests = []
        worker.fails = False
        worker.reused_tokens = 0
        worker.may_answer = threading.Event()
        worker.may_answer.set()
        threading.Thread(target=worker.serve_forever, daemon=True).start()
        url = f"--generation-url=http://127.0.0.1:{worker.server_port}"
        with Forked("router", model, "--port=0", url, *options) as router:
            service = Service(router.wait_for(r"listening at (\S+)")[1], api_key)
            eventually(lambda: service.http.get("/health").is_success, "the router is healthy")
            service.worker = worker
            yield service
        worker.shutdown()
