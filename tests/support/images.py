"""Images as clients send them: files, data: URLs, parts of messages, and a loopback server that has some."""

import base64
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

from transom.services.models.config import read_spec
from transom.services.router.options import RouterOptions
from transom.services.router.server import load_served_model


def file_of(image, kind="PNG", **settings):
    buffer = BytesIO()
    image.save(buffer, kind, **settings)
    return buffer.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height):
    """A PNG that claims this size, and has no pixels. Decoding it would fail."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"") + png_chunk(b"IEND", b"")


def data_url(image):
    """Of a picture, or of a file's bytes."""
    file = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts, role="user"):
    """A chat completion's message, of texts, pictures, files, and parts that are ready."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else url_part(data_url(part))

    return {"role": role, "content": [as_part(part) for part in parts]}


@cache
def router_model(folder, **options):
    """What a router with these options makes of a checkpoint, as its process for images has it."""
    model = load_served_model(folder, read_spec(folder), "m", 1 << 14, RouterOptions(**options))
    return replace(model, downloads={})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        status, headers, pieces = self.server.pages.get(self.path.partition("?")[0], (404, {}, []))
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)


@contextmanager
def media_server():
    """Its `pages` map paths to a status, headers and the pieces of a body. `requests` has paths and headers.

    It is at `url`, by its address, and at `other_url`, by the name localhost.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.pages, server.requests = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.other_url = f"http://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
