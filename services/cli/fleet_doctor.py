"""The fleet's half of `transom doctor`: who can be reached, and a real transfer between each pair of workers."""

import random
import secrets
from collections.abc import Iterator
from http.client import HTTPException
from io import BytesIO
from itertools import product
from json import loads
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from pydantic import SecretStr

from transom import TransomError
from transom.proto.codec import decode, encode
from transom.proto.generate import FRAME_HEADER_BYTES, Failure, GenerateRequest, KeepAlive, Sampling, Token
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo, pairing_fault
from transom.services.cli.doctor import SLOW_TRANSPORT_FIX, Finding

PROMPT_TOKENS = 1024
SILENCE_SECONDS = 15
_FAULTS = (TransomError, OSError, HTTPException, ValueError, LookupError)


def check_fleet(
    router: str | None, urls: list[str], api_key: SecretStr | None, token: SecretStr | None
) -> Iterator[Finding]:
    if router is not None:
        try:
            cluster = loads(_call(f"{router.removesuffix('/v1')}/cluster_info", api_key))
            urls = list(dict.fromkeys(urls + [worker["url"] for worker in cluster["workers"]]))
            yield Finding("ok", f"the router at {router} answers, and lists {len(cluster['workers'])} workers")
            for reason in cluster["degraded"]:
                yield Finding("problem", f"the router says: {reason}", "see that worker's log, and the lines below")
        except _FAULTS as error:
            yield _unreachable("router", router, error, "--api-key")
    infos = {}
    for url in urls:
        try:
            infos[url] = decode(_call(f"{url}/info", token), WorkerInfo)
            yield Finding("ok", f"the {infos[url].role} worker at {url} answers")
        except _FAULTS as error:
            yield _unreachable("worker", url, error, "--cluster-token")
    for context, generation in product(infos, repeat=2):
        if (infos[context].role, infos[generation].role) == ("context", "generation"):
            try:
                yield _transfer(context, generation, token)
            except _FAULTS as error:
                yield Finding("problem", f"a request to {generation} failed: {error}", "see that worker's log")


def _unreachable(role: str, url: str, error: Exception, secret_flag: str) -> Finding:
    if isinstance(error, HTTPError) and error.code == 401:
        return Finding("problem", f"the {role} at {url} wants a secret", f"give doctor its {secret_flag}")
    cause = error.reason if isinstance(error, URLError) else error
    return Finding(
        "problem", f"the {role} at {url} gives no usable answer: {cause}", "start it, or correct the URL or its --host"
    )


def _transfer(context_url: str, generation_url: str, token: SecretStr | None) -> Finding:
    def read_both() -> list[WorkerInfo]:
        return [decode(_call(f"{url}/info", token), WorkerInfo) for url in (context_url, generation_url)]

    (context, generation), pair = read_both(), f"from {context_url} to {generation_url}"
    if fault := pairing_fault(generation, context):
        return Finding(
            "problem", f"nothing can go {pair}: the first's {fault}", "start both with the same model and options"
        )
    # The first transfer also connects, so the second is the one that is timed.
    for length in (2, min(PROMPT_TOKENS, context.max_model_len - 1, generation.max_model_len - 1)):
        before, _ = read_both()
        request = GenerateRequest(
            prompt=token_buffer(random.choices(range(20, 100), k=length)).tobytes(),
            max_tokens=1,
            sampling=Sampling(seed=0),
            salt=secrets.token_bytes(),
            remote_prefill=True,
            contexts=(context,),
            request_id="doctor",
        )
        frames = BytesIO(_call(f"{generation_url}/generate", token, encode(request)))
        while size := int.from_bytes(frames.read(FRAME_HEADER_BYTES), "little"):
            if isinstance(output := decode(frames.read(size), Token, KeepAlive, Failure), Failure):
                raise TransomError(output.reason)
        after, receiver = read_both()
        if not (sent := after.status.transferred_bytes - before.status.transferred_bytes):
            fix = (
                "let them reach each other on every TCP port, and set UCX_NET_DEVICES to the interface that they share"
            )
            return Finding("problem", f"no KV arrived {pair}", fix)
    speed = sent / (after.status.sending_seconds - before.status.sending_seconds)
    text = (
        f"{sent / 2**20:.1f} MiB went {pair} at {speed / 1e9:.2f} GB/s over {' or '.join(receiver.status.transports)}"
    )
    return Finding("warning", text, SLOW_TRANSPORT_FIX) if "tcp" in receiver.status.transports else Finding("ok", text)


def _call(url: str, secret: SecretStr | None, body: bytes | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {secret.get_secret_value()}"} if secret else {}
    # Like the router, it goes by no proxy.
    with build_opener(ProxyHandler({})).open(Request(url, body, headers), timeout=SILENCE_SECONDS) as response:
        return bytes(response.read())
