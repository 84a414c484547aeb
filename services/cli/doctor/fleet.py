"""Checks a running fleet: who can be reached, and a real transfer between each pair of workers."""

import asyncio
import json
import random
import secrets
from collections.abc import Generator, Iterator
from http.client import HTTPException
from io import BytesIO
from itertools import cycle, islice, product
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from pydantic import SecretStr

from transom import TransomError
from transom.proto.codec import decode, encode
from transom.proto.generate import FRAME_HEADER_BYTES, Failure, GenerateRequest, KeepAlive, Sampling, Token
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo, pairing_fault
from transom.services.cli.bench.client import PROMPT_IDS
from transom.services.cli.doctor.findings import Finding, transfer_finding
from transom.services.router.fleet.discovery import look_up
from transom.services.router.fleet.members.replicas import replica_url, why_out_of_bounds

PROMPT_TOKENS = 1024
TIMEOUT_SECONDS = 15
# All that a missing server, or one that is not Transom, can cause.
_REQUEST_ERRORS = (TransomError, OSError, HTTPException, ValueError, LookupError)
_NO_KV_FIX = "let them reach each other on every TCP port, and set UCX_NET_DEVICES to the interface that they share"
_REPLICA_FIX = "give routers the worker's own http address, and let them reach its machines on every TCP port"
_GRAVITY = ("ok", "warning", "problem")


def check_fleet(
    router_url: str | None, worker_urls: list[str], api_key: SecretStr | None, token: SecretStr | None
) -> Iterator[Finding]:
    """Check the router if there is one, then the given workers and those that it lists, then their transfers."""
    if router_url is not None:
        worker_urls = yield from _check_router(router_url, worker_urls, api_key)

    roles = {}
    replica_urls = {}
    for url in worker_urls:
        try:
            info = _fetch_info(url, token)
            roles[url] = info.role
            replica_urls[url] = yield from _check_replicas(url, info, token)
        except _REQUEST_ERRORS as error:
            yield _unreachable("worker", url, error, "--cluster-token")

    context_urls = [url for url, role in roles.items() if role == "context"]
    generation_urls = [url for url, role in roles.items() if role == "generation"]
    for context_url, generation_url in product(context_urls, generation_urls):
        try:
            yield _check_transfers(replica_urls[context_url], replica_urls[generation_url], token)
        except _REQUEST_ERRORS as error:
            yield Finding("problem", f"a request to {generation_url} failed: {error}", "see that worker's log")


def _check_router(url: str, worker_urls: list[str], api_key: SecretStr | None) -> Generator[Finding, None, list[str]]:
    """Yield what the router says of the fleet, and return `worker_urls` with the router's workers added."""
    try:
        cluster = json.loads(_request(f"{url.removesuffix('/v1')}/cluster_info", api_key))
        listed_urls = [worker["url"] for worker in cluster["workers"]]
        worker_urls = list(dict.fromkeys(worker_urls + listed_urls))
        yield Finding("ok", f"the router at {url} answers, and lists {len(listed_urls)} workers")
        for reason in cluster["degraded"]:
            yield Finding("problem", f"the router says: {reason}", "see that worker's log, and the lines below")
    except _REQUEST_ERRORS as error:
        yield _unreachable("router", url, error, "--api-key")
    return worker_urls


def _check_replicas(url: str, worker: WorkerInfo, token: SecretStr | None) -> Generator[Finding, None, list[str]]:
    """Yield that a worker answers, and which of its replicas do not. Return the URLs of those that do."""
    size = f", and has {1 + len(worker.other_replicas)} replicas" if worker.other_replicas else ""
    yield Finding("ok", f"the {worker.role} worker at {url} answers{size}")
    # A router judges replicas by the worker's address, and not by its name.
    address, *_ = asyncio.run(look_up(url)) or [url]
    answering = [url]
    for index, replica in enumerate(worker.other_replicas, start=1):
        its_url = replica_url(url, replica)
        fault = why_out_of_bounds(address, replica) or _replica_fault(its_url, worker.status.run, token)
        if fault:
            yield Finding("problem", f"replica {index} of {url}, at {its_url}, cannot be used: {fault}", _REPLICA_FIX)
        else:
            answering.append(its_url)
    return answering


def _replica_fault(url: str, run: str, token: SecretStr | None) -> str | None:
    try:
        is_same_worker = _fetch_info(url, token).status.run == run
    except _REQUEST_ERRORS as error:
        return str(error.reason if isinstance(error, URLError) else error)
    return None if is_same_worker else "another worker answers there"


def _unreachable(role: str, url: str, error: Exception, secret_flag: str) -> Finding:
    if isinstance(error, HTTPError) and error.code == 401:
        return Finding("problem", f"the {role} at {url} wants a secret", f"give doctor its {secret_flag}")
    cause = error.reason if isinstance(error, URLError) else error
    fix = "start it, or correct the URL or its --host"
    return Finding("problem", f"the {role} at {url} gives no usable answer: {cause}", fix)


def _check_transfers(context_urls: list[str], generation_urls: list[str], token: SecretStr | None) -> Finding:
    """Have each replica of two workers take part in a transfer, and return the first of the gravest findings."""
    pairs = islice(zip(cycle(context_urls), cycle(generation_urls)), max(len(context_urls), len(generation_urls)))
    findings = [_check_transfer(context_url, generation_url, token) for context_url, generation_url in pairs]
    return max(findings, key=lambda finding: _GRAVITY.index(finding.level))


def _check_transfer(context_url: str, generation_url: str, token: SecretStr | None) -> Finding:
    """Have one worker prefill for the other, and work out the transfer's speed from the sender's counters."""
    direction = f"from {context_url} to {generation_url}"
    context = _fetch_info(context_url, token)
    generation = _fetch_info(generation_url, token)
    mismatch = pairing_fault(generation, context)
    if mismatch:
        fix = "start both with the same model and options"
        return Finding("problem", f"nothing can go {direction}: the first's {mismatch}", fix)

    # The first transfer also connects, so it is short, and the second is the one that is timed.
    timed_length = min(PROMPT_TOKENS, context.max_model_len - 1, generation.max_model_len - 1)
    for length in (2, timed_length):
        before = _fetch_info(context_url, token).status
        _generate_with_remote_prefill(generation_url, context, length, token)
        after = _fetch_info(context_url, token).status
        sent_bytes = after.transferred_bytes - before.transferred_bytes
        if not sent_bytes:
            return Finding("problem", f"no KV arrived {direction}", _NO_KV_FIX)

    gigabytes_per_second = sent_bytes / (after.sending_seconds - before.sending_seconds) / 1e9
    transports = _fetch_info(generation_url, token).status.transports
    text = f"{sent_bytes / 2**20:.1f} MiB went {direction} at {gigabytes_per_second:.2f} GB/s"
    return transfer_finding(f"{text} over {' or '.join(transports)}", transports)


def _generate_with_remote_prefill(url: str, context: WorkerInfo, prompt_tokens: int, token: SecretStr | None) -> None:
    """Ask a generation worker for one token, as a router would. A fresh salt keeps both caches from helping."""
    prompt = random.choices(PROMPT_IDS, k=prompt_tokens)
    request = GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=1,
        sampling=Sampling(seed=0),
        salt=secrets.token_bytes(),
        remote_prefill=True,
        contexts=(context,),
        request_id="doctor",
    )
    frames = BytesIO(_request(f"{url}/generate", token, encode(request)))
    while size := int.from_bytes(frames.read(FRAME_HEADER_BYTES), "little"):
        output = decode(frames.read(size), Token, KeepAlive, Failure)
        if isinstance(output, Failure):
            raise TransomError(output.reason)


def _fetch_info(url: str, token: SecretStr | None) -> WorkerInfo:
    return decode(_request(f"{url}/info", token), WorkerInfo)


def _request(url: str, secret: SecretStr | None, body: bytes | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {secret.get_secret_value()}"} if secret else {}
    # The router uses no proxy, so neither does this.
    opener = build_opener(ProxyHandler({}))
    with opener.open(Request(url, body, headers), timeout=TIMEOUT_SECONDS) as response:
        return bytes(response.read())
