"""Separate hosts, as network namespaces."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


def run_in_own_network(module, *arguments):
    if not shutil.which("ip") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this needs iproute2 and user namespaces")
    # Not with -m, since each process that is forked for the scenario would then import it again.
    program = f"import pathlib, sys, {module}; {module}.main(*map(pathlib.Path, sys.argv[1:]))"
    subprocess.run([*UNSHARE, sys.executable, "-c", program, *arguments], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.wide
def test_workers_on_other_hosts_are_found_by_name_and_outlast_a_cut_link(tiny, tmp_path):
    run_in_own_network("end_to_end.hosts", tiny("gemma3"), tmp_path / "hosts")


@pytest.mark.wide
def test_a_worker_on_two_hosts_serves_and_no_request_fails_when_it_loses_one(tiny, tmp_path):
    run_in_own_network("end_to_end.split_workers", tiny("gemma3"), tmp_path / "hosts")
