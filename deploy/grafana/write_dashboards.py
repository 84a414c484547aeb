"""Writes dashboards/*.json. Run it after changing a panel; a test checks that the files are current."""

import json
from functools import partial
from pathlib import Path

SOURCE = {"type": "prometheus", "uid": "prometheus"}


def in_role(series, role=".+"):
    """The series of the workers that have a role now, labelled with it.

    A scrape job knows only the role that a worker started in. That stands for a release that has no metric for it.
    """
    says = f'transom_worker_role{{role=~"{role}"}} == 1'
    started = f'transom_requests_running{{role=~"{role}"}} unless on (instance) transom_worker_role'
    return f"({series}) * on (instance) group_left (role) group by (instance, role) ({says} or {started})"


def rate(metric, by="", role=None):
    rates = f"rate(transom_{metric}[$__rate_interval])"
    return f"sum by ({by}) ({in_role(rates, role) if role else rates})"


def rate_by_role(metric, by="role"):
    return rate(metric, by, role=".+")


def quantile(level, histogram, by="le"):
    return f"histogram_quantile({level}, {rate(f'{histogram}_seconds_bucket', by)})"


def quantiles(histogram):
    return {f"p{level}": quantile(level / 100, histogram) for level in (50, 95, 99)}


def accepted_among(metric):
    """For each generation worker. It is 0 on one that has no drafts."""
    accepted = rate('speculative_tokens_total{outcome="accepted"}', "instance", "generation")
    return {"{{instance}}": f"{accepted} / clamp_min({rate(metric, 'instance')}, 1e-9)"}


def store_entries(operation):
    return {"{{outcome}}": rate(f'kv_store_entries_total{{operation="{operation}"}}', "outcome")}


SENDING = rate("kv_transfer_seconds_total", "instance")
# Both ends of a transfer count it, so these are taken from the generation workers alone.
MOVED, SAVED = (partial(rate, f"kv_transfer_{each}_total", role="generation") for each in ("bytes", "saved_bytes"))
USED = 'sum by (role, instance) (transom_kv_pool_bytes{{state="{}"}}) / sum by (role, instance) (transom_kv_pool_bytes)'
HELD_BLOCKS = 'transom_kv_blocks{state!="free"}'
TRANSPORTS = in_role("transom_kv_transport_peers", "generation")
WAIT = 'first_token_stage_seconds_bucket{stage="transfer"}'
WORKER = "{{role}} {{instance}}"
"""The legend of a query that has a series for each worker. `panel` gives those their workers' present roles."""

# Each panel is a title, a unit, and its queries by legend.
DASHBOARDS = {
    "service": [
        ("Requests", "reqps", {"{{status}}": rate("requests_total", "status") + " > 0"}),
        ("Tokens a second", "short", {each: rate(f"{each}_tokens_total") for each in ("prompt", "completion")}),
        ("Ready workers", "short", {"{{role}}": "min by (role) (transom_workers_ready)"}),
        ("Time to first token", "s", quantiles("time_to_first_token")),
        ("Its stages, p95", "s", {"{{stage}}": quantile(0.95, "first_token_stage", "le, stage")}),
        ("Time between tokens", "s", quantiles("inter_token")),
        ("Request duration", "s", quantiles("request_duration")),
        (
            "Requests in workers",
            "short",
            {
                f"{{{{role}}}} {each}": f"sum by (role) ({in_role(f'transom_requests_{each}')})"
                for each in ("running", "waiting")
            },
        ),
        ("Longest wait", "s", {"{{role}}": f"max by (role) ({in_role('transom_longest_wait_seconds')})"}),
        ("Refusals", "reqps", {"{{reason}}": rate("refusals_total", "reason")}),
        (
            "Failovers and quarantine",
            "ops",
            {"failovers": rate("failovers_total")}
            | {each: rate(f"quarantine_{each}_total") for each in ("trials", "convictions")},
        ),
        ("Role changes", "short", {WORKER: "increase(transom_worker_role_changes_total[$__rate_interval])"}),
        ("Pressure on each role", "percentunit", {"{{role}}": "max by (role) (transom_role_pressure)"}),
        ("Changes to the fleet", "ops", {"{{change}}": rate("fleet_changes_total", "change")}),
        ("Device busy", "percentunit", {WORKER: rate("device_busy_seconds_total", "role, instance")}),
    ],
    "cache": [
        ("Pool held by requests", "percentunit", {WORKER: USED.format("active")}),
        ("Pool kept for reuse", "percentunit", {WORKER: USED.format("cached")}),
        (
            "Prompt tokens reused",
            "percentunit",
            {"reused": f"{rate('cached_prompt_tokens_total')} / {rate('prompt_tokens_total')}"},
        ),
        (
            "Blocks",
            "short",
            {"{{role}} {{window}} {{state}}": f"sum by (role, window, state) ({in_role(HELD_BLOCKS)})"},
        ),
        ("Blocks by tier", "short", {"{{tier}} {{window}}": "sum by (tier, window) (transom_kv_tier_blocks)"}),
        ("Blocks reused", "ops", {"{{role}} {{tier}}": rate_by_role("kv_reused_blocks_total", "role, tier")}),
        ("Preemptions", "ops", {"{{role}}": rate_by_role("preemptions_total")}),
        ("Blocks through scratch", "ops", {"{{role}}": rate_by_role("kv_scratch_blocks_total")}),
        (
            "Share for retention in use",
            "percentunit",
            {"{{instance}} {{tier}}": "transom_kv_retained_bytes / (transom_kv_retention_limit_bytes > 0)"},
        ),
        ("Retained prefixes", "short", {"{{tier}}": "sum by (tier) (transom_kv_retained_prefixes)"}),
        ("Retention ended", "ops", {"{{cause}}": rate("kv_retention_ends_total", "cause")}),
        ("Disk errors", "ops", {WORKER: rate("kv_disk_errors_total", "role, instance")}),
    ],
    "transfer": [
        ("Bytes moved", "Bps", {"window {{window}}": MOVED("window")}),
        ("Bytes saved", "Bps", {"{{reason}}": SAVED("reason")}),
        ("Share saved", "percentunit", {"saved": f"{SAVED()} / ({SAVED()} + {MOVED()})"}),
        (
            "Transport in use",
            "short",
            {"{{transport}}": f"sum by (transport) ({TRANSPORTS}) > 0"},
        ),
        (
            "Speed while sending",
            "Bps",
            {"{{instance}}": f"{rate('kv_transfer_bytes_total', 'instance')} / ({SENDING} > 0)"},
        ),
        ("Wait beyond prefill, p95", "s", {"wait": f"histogram_quantile(0.95, {rate(WAIT, 'le')})"}),
        ("Open transfers", "short", {WORKER: "transom_kv_transfers_open"}),
        ("Failed remote prefills", "ops", {"failures": rate("remote_prefill_failures_total")}),
        ("Reads from peers", "ops", {"{{role}} {{outcome}}": rate("kv_peer_reads_total", "role, outcome")}),
        ("Bytes of reads", "Bps", {"{{role}} {{direction}}": rate("kv_peer_read_bytes_total", "role, direction")}),
    ],
    "migration": [
        ("Moves by cause", "ops", {"{{cause}}": rate("stream_moves_total", "cause")}),
        ("Moves by outcome", "ops", {"{{outcome}}": rate("stream_moves_total", "outcome")}),
        (
            "Pause of a moved stream",
            "s",
            # A quantile is NaN while no stream moves.
            {level: f"({query} > 0) or vector(0)" for level, query in quantiles("stream_move_pause").items()},
        ),
        (
            "Streams in and out",
            "ops",
            {"{{instance}} {{direction}}": rate("stream_migrations_total", "instance, direction")},
        ),
        ("Bytes moved", "Bps", {"{{instance}}": rate("stream_migration_bytes_total", "instance")}),
    ],
    "store": [
        ("Store answers", "short", {WORKER: "transom_kv_store_reachable"}),
        ("Prompts looked up", "ops", {"{{outcome}}": rate("kv_store_lookups_total", "outcome")}),
        ("Prefixes read", "ops", {"{{outcome}}": rate("kv_store_reads_total", "outcome")}),
        ("Entries that never left the device", "ops", {"entries": rate("kv_store_uncopied_entries_total")}),
        ("Lookups", "ops", store_entries("exists")),
        ("Reads", "ops", store_entries("get")),
        ("Writes", "ops", store_entries("put")),
        ("Bytes", "Bps", {"{{direction}}": rate("kv_store_bytes_total", "direction")}),
        ("Calls, p95", "s", {"{{operation}}": quantile(0.95, "kv_store_call", "le, operation") + " > 0"}),
        ("Bytes that wait to be written", "bytes", {WORKER: "transom_kv_store_unwritten_bytes"}),
        ("Bytes retained in the store", "bytes", {WORKER: "transom_kv_store_retained_bytes"}),
        ("Entries too many to retain", "ops", {"entries": rate("kv_store_unretained_entries_total")}),
    ],
    "speculation": [
        ("Drafts", "ops", {"{{outcome}}": rate("speculative_tokens_total", "outcome")}),
        ("Drafts accepted", "percentunit", accepted_among("speculative_tokens_total")),
        ("Tokens that came from drafts", "percentunit", accepted_among("generated_tokens_total")),
    ],
    "adapters": [
        ("Requests, top 10", "reqps", {"{{adapter}}": f"topk(10, {rate('adapter_requests_total', 'adapter')})"}),
        (
            "Adapters loaded",
            "short",
            {"served": "max(transom_adapters_served)", WORKER: "transom_adapters_loaded"},
        ),
        ("Adapters in slots", "short", {WORKER: "transom_adapters_in_slots"}),
        ("Page-ins", "ops", {WORKER: rate("adapter_page_ins_total", "role, instance")}),
    ],
}


def panel(index, title, unit, queries):
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": title,
        "datasource": SOURCE,
        "gridPos": {"x": index % 3 * 8, "y": index // 3 * 8, "w": 8, "h": 8},
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": [
            {"refId": "ABC"[number], "expr": in_role(query) if legend == WORKER else query, "legendFormat": legend}
            for number, (legend, query) in enumerate(queries.items())
        ],
    }


def dashboard(name):
    return {
        "uid": f"transom-{name}",
        "title": f"Transom {name}",
        "tags": ["transom"],
        "links": [{"type": "dashboards", "tags": ["transom"], "keepTime": True}],
        "schemaVersion": 39,
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
        "panels": [panel(index, *each) for index, each in enumerate(DASHBOARDS[name])],
    }


if __name__ == "__main__":
    for name in DASHBOARDS:
        (Path(__file__).with_name("dashboards") / f"{name}.json").write_text(
            json.dumps(dashboard(name), indent=1) + "\n"
        )
