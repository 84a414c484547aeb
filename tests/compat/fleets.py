"""Workers and routers of either tree, on a release's own small checkpoint."""

import httpx
import msgpack

from support.waiting import PATIENCE_SECONDS, eventually

TOKEN = "cluster-secret"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
SERVER_OPTIONS = ["--port=0", f"--cluster-token={TOKEN}"]
WORKER_OPTIONS = [
    *("--backend=cpu", "--dtype=float32", "--threads=1", "--max-num-tokens=16", "--kv-cache-size=64KiB"),
    *("--disk-cache-size=16MiB", f"--transfer-timeout={PATIENCE_SECONDS}"),
]
ROUTER_OPTIONS = [
    "--served-model-name=tiny",
    "--max-local-prefill-length=0",
    f"--worker-timeout={PATIENCE_SECONDS}",
]
WORKERS = {
    "context": ["context", "--tokens-per-block=4"],
    "generation": ["generation", "--tokens-per-block=4"],
    # What a context worker sends to this one travels as slices of pages.
    "wide-generation": ["generation", "--tokens-per-block=8", "--tensor-parallel-size=2"],
    "staged-context": ["context", "--tokens-per-block=4", "--pipeline-parallel-size=2"],
    "staged-generation": ["generation", "--tokens-per-block=4", "--pipeline-parallel-size=2"],
    "striped-generation": ["generation", "--tokens-per-block=4", "--context-parallel-size=2", "--backend=torch"],
    "narrowing-context": ["context", "--tokens-per-block=4", "--transfer-dtype=fp8"],
    "fp8-context": ["context", "--tokens-per-block=4", "--kv-cache-dtype=fp8", "--backend=torch"],
    "fp8-generation": ["generation", "--tokens-per-block=4", "--kv-cache-dtype=fp8", "--backend=torch"],
}


def post(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 200, f"POST {route} gave {response.status_code}: {response.text}"
    return response.json()


def complete(router, prompt, **fields):
    """The reply with its token ids and log-probabilities. It is greedy unless `fields` say otherwise."""
    usual = {"max_tokens": 8, "temperature": 0, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    return post(router, "/v1/completions", prompt=prompt, **usual | fields)


def worker_identity(worker):
    """What a worker says that its peers must share, including the digest of its weights."""
    info = msgpack.unpackb(worker.get("/info").raise_for_status().content)["body"]
    return {"model": info["model"], "transport": info["transport"]}


class Servers:
    """Gives an HTTP client for each server of one tree. A server starts when first wanted, and ends with `stack`."""

    def __init__(self, tree, model, disk_cache, stack):
        self._tree, self._model, self._disk_cache, self._stack = tree, model, disk_cache, stack
        self._workers, self._routers = {}, {}

    def worker(self, name, *more_options):
        if (name, more_options) not in self._workers:
            role, *layout = WORKERS[name]
            options = [*WORKER_OPTIONS, *layout, *more_options, f"--disk-cache-path={self._disk_cache}"]
            self._workers[name, more_options] = self._start(role, options, r"ready at (http://[0-9.:]+)")
        return self._workers[name, more_options]

    def router(self, context, generation):
        """The workers may be another tree's."""
        if (context, generation) not in self._routers:
            router = self.start_router(context, generation)
            eventually(lambda: _are_workers_ready(router), "the router has found its workers")
            self._routers[context, generation] = router
        return self._routers[context, generation]

    def start_router(self, context, generation):
        urls = [f"--context-url={context.base_url}", f"--generation-url={generation.base_url}"]
        return self._start("router", [*ROUTER_OPTIONS, *urls], r"listening at (http://[0-9.:]+)")

    def own_router(self, generation="generation"):
        return self.router(self.worker("context"), self.worker(generation))

    def _start(self, role, options, announcement):
        process = self._stack.enter_context(self._tree.start(role, self._model, *SERVER_OPTIONS, *options))
        url = process.wait_for(announcement)[1]
        return self._stack.enter_context(httpx.Client(base_url=url, headers=AUTHORIZATION, timeout=PATIENCE_SECONDS))


def _are_workers_ready(router):
    workers = router.get("/cluster_info").json()["workers"]
    for worker in workers:
        # Waiting would not help.
        assert not (worker["problem"] or "").startswith("refused"), f"{worker['role']} worker {worker['problem']}"
    return len(workers) == 2 and all(worker["ready"] for worker in workers)
