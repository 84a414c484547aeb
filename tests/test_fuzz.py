"""A few seconds of `make fuzz`."""

import subprocess
import sys

import pytest

import fuzz
from fuzzing import wire
from transom.proto import adapters, channel, generate, migration, reads, reset, retention, transfer, workers
from transom.proto.codec import Message
from transom.proto.images import Tile


@pytest.mark.wide
def test_a_short_run_tries_every_kind_of_case_and_finds_no_fault():
    command = [sys.executable, fuzz.__file__, "--seed=1", "--max-cases=400"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(kind.__name__ in result.stdout for kind in fuzz.WEIGHTS)


def test_the_fuzzer_knows_every_kind_of_message():
    modules = (adapters, channel, generate, migration, reads, reset, retention, transfer, workers)
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    kinds = {kind for kind in classes if issubclass(kind, Message)} - {Message, transfer.KvRequest, Tile}
    parts = {generate.Sampling, channel.PackedTokens, channel.StreamOutput, transfer.WantedBlocks}
    parts |= {workers.WorkerStatus, workers.ReplicaAddress, workers.DrafterInfo, workers.ReadRates}
    parts |= {adapters.AdapterEntry, migration.StreamPath, reads.Holder, retention.RetentionRange}
    assert kinds - parts == set(wire.KINDS)
