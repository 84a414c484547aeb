"""Prints the share of requests that meet both targets, for each split of the workers and with the balancer."""

import argparse

from simulation.goodput.loads import BOTH_LONG, LONG_PROMPTS, LONG_REPLIES, WORKERS, arrivals, serve

LOADS = {
    "swinging": [LONG_PROMPTS, LONG_REPLIES],
    "prompts": [LONG_PROMPTS],
    "replies": [LONG_REPLIES],
    "both": [BOTH_LONG],
}
SMALL_CHUNK_TOKENS = 192
FLEETS = {f"{contexts}+{WORKERS - contexts}": {"contexts": contexts} for contexts in range(WORKERS)}
FLEETS[f"0+{WORKERS}-chunked"] = {"contexts": 0, "tokens_per_step": SMALL_CHUNK_TOKENS}
FLEETS["balanced"] = {"contexts": WORKERS // 2, "balances": True}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", choices=LOADS, default="swinging")
    parser.add_argument("--phases", type=int, default=2)
    parser.add_argument("--phase-seconds", type=float, default=120)
    parser.add_argument("--utilization", type=float, default=0.75, help="of the best split for each phase")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--fleets", choices=FLEETS, nargs="+", default=FLEETS, help="context + generation workers")
    options = parser.parse_args()
    phases = (LOADS[options.load] * options.phases)[: options.phases]
    for seed in options.seeds:
        requests = list(arrivals(seed, phases, options.phase_seconds, options.utilization))
        for name in options.fleets:
            outcome = serve(seed, requests, **FLEETS[name])
            changes = "".join(f"  {at} s: {contexts}+{WORKERS - contexts}" for at, contexts in outcome.splits)
            shares = (
                f"{outcome.good / outcome.requests:6.1%} ({outcome.without_stall / outcome.requests:6.1%} unstalled)"
            )
            print(f"seed {seed}  {name:12} {shares} of {outcome.requests}{changes}", flush=True)


main()
