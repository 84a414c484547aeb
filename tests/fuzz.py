"""`make fuzz`: odd input for the routes, the decoders and the parsers. None may bring a 5xx, a crash or a hang."""

import argparse
import io
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import psutil

from fuzzing import declarations, images, parsers, routes, wire
from fuzzing.watchdog import Watchdog, cap_memory
from support.adapters import write_adapter
from support.scripted import TOOLS_TEMPLATE
from support.servers import served
from support.vision_checkpoints import build_vision_checkpoint

HANG_SECONDS = 90
MOST_SHOWN_CHARACTERS = 4000
SHOWN_LOG_LINES = 60
SERVE_OPTIONS = ["--dtype=float32", "--kv-cache-size=32MiB", "--threads=1", "--device=cpu", "--served-model-name=tiny"]
# A damaged header may claim a size that is allowed, and whose memory would count as growth.
SERVE_OPTIONS += [f"--max-image-pixels={images.MOST_PIXELS}"]
TOKEN = "cluster-secret"
SERVE_OPTIONS += [f"--cluster-token={TOKEN}"]
# How often each kind of case is drawn. Those that need no server are far quicker.
SERVER_WEIGHTS = {
    routes.post_to_router: 8,
    routes.odd_path_to_router: 1,
    routes.change_adapters: 1,
    routes.change_workers: 1,
    wire.post_to_adapters: 1,
    wire.post_to_generate: 2,
    wire.post_to_channel: 1,
    wire.get_from_worker: 1,
}
WEIGHTS = SERVER_WEIGHTS | {
    wire.decode_message: 30,
    wire.split_frames: 5,
    wire.claim_sharding: 5,
    parsers.parse_reply: 25,
    declarations.declare_tools: 5,
    images.decode_image: 10,
}


class FindingError(Exception):
    """A case has failed."""


def run_case(service, watchdog, seed, number):
    """Run one case, and return the name of its kind."""
    rng = random.Random(f"{seed} {number}")
    [kind] = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    case = kind(rng, service)
    given = next(case)
    signal.alarm(HANG_SECONDS)
    try:
        next(case, None)
        if kind in SERVER_WEIGHTS:
            watchdog.check()
    except Exception:
        shown = repr(given)
        raise FindingError(
            f"{traceback.format_exc()}\n{kind.__name__} failed on this input of {len(shown)} characters:\n"
            f"{shown[:MOST_SHOWN_CHARACTERS]}\nTo run it again: make fuzz OPTIONS='--seed {seed} --case {number}'"
        ) from None
    finally:
        signal.alarm(0)
    return kind.__name__


def _on_alarm(*_):
    raise TimeoutError(f"the case has hung for {HANG_SECONDS} s")


def run(service, seed, numbers, seconds):
    """Run the cases with these numbers until the time is up, and count them by kind."""
    service.http.timeout = None
    service.worker_urls = {role: service.worker_url(role) for role in ("context", "generation")}
    # The first requests load kernels and the grammar compiler, which is no growth.
    service.post("/v1/completions", prompt="Hello", response_format={"type": "json_object"}).raise_for_status()
    signal.signal(signal.SIGALRM, _on_alarm)
    cap_memory(psutil.Process())
    counts = Counter()
    deadline = time.monotonic() + seconds
    with Watchdog(service) as watchdog:
        for number in itertools.takewhile(lambda _: time.monotonic() < deadline, numbers):
            counts[run_case(service, watchdog, seed, number)] += 1
        service.assert_clean()
        watchdog.check()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--case", type=int, help="run only the case with this number")
    parser.add_argument("--max-cases", type=int, help="stop after this many cases, even if time is left")
    options = parser.parse_args()
    os.environ["UCX_NET_DEVICES"] = "lo"
    print(f"Seed {options.seed}", flush=True)
    numbers = itertools.islice(itertools.count(), options.max_cases) if options.case is None else [options.case]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Room for a prompt with tools, at a token for each byte.
        model = build_vision_checkpoint("gemma3", folder / "model")
        config = json.loads((model / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = 768
        (model / "config.json").write_text(json.dumps(config))
        template = folder / "tools.jinja"
        template.write_text(TOOLS_TEMPLATE)
        adapter = write_adapter(model, folder / "adapter", target_modules=".*language_model.*q_proj")
        # An odd path may be taken for a name on the hub, which is not to be asked.
        settings = {"access": [TOKEN], "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
        log = io.StringIO()
        try:
            with (
                redirect_stdout(log),
                served(model, *SERVE_OPTIONS, f"--chat-template={template}", **settings) as service,
            ):
                service.adapter = str(adapter)
                counts = run(service, options.seed, numbers, 60 * options.minutes)
        except (FindingError, AssertionError) as finding:
            print(*log.getvalue().splitlines()[-SHOWN_LOG_LINES:], sep="\n")
            sys.exit(str(finding))
    print(f"No fault in {counts.total()} cases: {dict(counts)}")


if __name__ == "__main__":
    main()
