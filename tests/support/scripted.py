"""A real router in front of a worker that says what a test tells it to, for replies that no tiny model gives."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import AutoTokenizer

from support.servers import Forked, Service
from support.waiting import eventually
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, GenerateRequest, Token, frame
from transom.proto.workers import WorkerInfo
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint

TOOLS_TEMPLATE = (
    "{% if tools %}Write calls as JSON in <tool_call> tags. Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}{{ '\\n' }}"
    "{% endfor %}{{ mood }}assistant:"
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(encode(self.server.info))

    def do_POST(self):
        request = decode(self.rfile.read(int(self.headers["Content-Length"])), GenerateRequest)
        self.server.requests.append(request)
        tokenizer = self.server.tokenizer
        *ids, last = [*tokenizer.encode(self.server.script, add_special_tokens=False), tokenizer.eos_token_id][
            : request.max_tokens
        ]
        ending = Token(id=last, logprob=0.0, finish="stop" if last == tokenizer.eos_token_id else "length")
        outputs = [Token(id=token, logprob=0.0) for token in ids]
        self._answer(b"".join(map(frame, [*outputs, Failure(reason="broken") if self.server.fails else ending])))

    def _answer(self, body):
        self.send_response_only(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def scripted_service(model, *options):
    """Set `service.worker.script` to the text of the reply."""
    identity = read_spec(find_checkpoint(model, None).folder).identity()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as worker:
        worker.info = WorkerInfo(
            role="generation", address=b"", max_model_len=999, transfer_all_blocks=False, model=identity, transport={}
        )
        worker.tokenizer, worker.requests, worker.fails = AutoTokenizer.from_pretrained(model), [], False
        threading.Thread(target=worker.serve_forever, daemon=True).start()
        url = f"--generation-url=http://127.0.0.1:{worker.server_port}"
        with Forked("router", model, "--port=0", url, *options) as router:
            service = Service(router.wait_for(r"listening at (\S+)")[1])
            eventually(lambda: service.http.get("/health").is_success, "the router is healthy")
            service.worker = worker
            yield service
        worker.shutdown()
