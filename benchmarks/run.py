"""`make bench`: measures every figure in docs/performance.md."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from adapters import lora
from against_llama import alone, cores, mixed, quantized
from against_transformers import recurrent
from calls import calls
from feeding import feeding
from growth import scaling
from isolation import isolation, waiting
from layouts import stages, stripes
from link import transfer
from long_contexts import sparse
from moving import migration
from perplexity import perplexity
from rig import Setup
from sampling import sampling
from speculation import drafting, lookup
from starting import start
from store import store
from streaming import streaming

HERE = Path(__file__).parent


def cache(setup):
    subprocess.run([sys.executable, HERE / "cache_manager.py"], check=True)


def routing(setup):
    subprocess.run([sys.executable, "-m", "simulation.chats"], check=True)


OUR_OWN = (transfer, start, streaming, feeding, sampling, calls, scaling, cache, routing, isolation, waiting)
AGAINST_OTHERS = (recurrent, cores, quantized, perplexity, alone, mixed)
WITH_AND_WITHOUT = (stages, stripes, sparse, lookup, drafting, lora, migration, store)
PARTS = {part.__name__: part for part in (*OUR_OWN, *WITH_AND_WITHOUT, *AGAINST_OTHERS)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"some of: {' '.join(PARTS)}")
    parser.add_argument("--llama-server", help="the program, built for this processor")
    parser.add_argument("--f16", help="SmolLM2-135M-Instruct as an F16 GGUF file")
    parser.add_argument("--q8", help="the same as Q8_0")
    parser.add_argument("--q4", help="the same as Q4_0")
    options = parser.parse_args()

    os.environ["UCX_NET_DEVICES"] = "lo"
    # Our lines must stay in order with the tables that child processes print.
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        gguf_files = {"f16": options.f16, "q8": options.q8, "q4": options.q4}
        setup = Setup(Path(folder), options.llama_server, gguf_files)
        for name in options.parts:
            PARTS[name](setup)


if __name__ == "__main__":
    main()
