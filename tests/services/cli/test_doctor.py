"""`transom doctor`, on this machine and on a real service."""

import os
import re

from support.servers import free_port, run_transom


def test_doctor_notices_when_ucx_falls_back_to_tcp(monkeypatch):
    monkeypatch.setitem(os.environ, "UCX_CMA_MEMORY_INVALIDATE", "n")
    result = run_transom("doctor")
    assert re.search(r"ok +UCX 1\.\d+.*libucp.*\nwarning .* GB/s over tcp\n +Fix: ", result.stdout), result.stdout


def test_doctor_measures_a_transfer_between_real_workers_and_names_a_missing_one(service):
    result = run_transom("doctor", service.url)
    assert result.returncode == 0
    assert re.search(r"0\.3 MiB went from \S+ to \S+ at [\d.]+ GB/s over (cma|tcp)", result.stdout)
    result = run_transom("doctor", f"--context-url=http://127.0.0.1:{free_port()}")
    assert result.returncode == 1 and re.search("problem .*Connection refused\n +Fix: start it", result.stdout)
