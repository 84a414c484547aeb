"""A rank reads its own bytes of a checkpoint, ahead of their use, and keeps neither files nor their pages."""

import ctypes
import json
import mmap
import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from support import noise
from support.waiting import PATIENCE_SECONDS
from transom import TransomError
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.models.layers.moe import load_moe
from transom.services.models.layers.specs import MoeSpec
from transom.services.models.loading.experts import open_experts
from transom.services.models.loading.files import read_ahead, tensors
from transom.services.models.loading.files.tensors import tensors_in
from transom.services.models.loading.names import StackedExperts, TensorNames
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.quantization.announcement import read_quantization
from transom.services.models.ranks import Ranks

SIZE = 1024
NAMES = ("gate_proj", "up_proj", "down_proj")


def saved(folder, content):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in content.items()}, path)
    return path


def opened(path, linear, **layout):
    quantization = read_quantization({"quantization_config": noise.SECTIONS[linear]}, {}, False)
    return Weights([path], TensorNames(stacked_experts=StackedExperts(**layout)), quantization)


def separate_experts(linear, count):
    matrix = linear(SIZE, SIZE)
    modules = [f"mlp.experts.{expert}.{name}" for expert in range(count) for name in NAMES]
    return {f"{module}.{name}": tensor for module in modules for name, tensor in matrix.items()}


@pytest.mark.parametrize("padding", [0, 1])
def test_tensors_are_read_as_they_were_saved_even_if_the_header_leaves_them_unaligned(tmp_path, padding):
    dtypes = [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.int32, torch.int8]
    shapes = [(), (0, 3), (5, 7), (300, 301)]
    content = {f"{dtype}{shape}": torch.randint(99, shape).to(dtype) for dtype in dtypes for shape in shapes}
    path = saved(tmp_path, content)
    whole = path.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = whole[8 : 8 + length] + b" " * padding
    path.write_bytes(len(header).to_bytes(8, "little") + header + whole[8 + length :])
    views = {stored.name: stored.view() for stored in tensors_in(path)}
    torch.testing.assert_close(views, content, rtol=0, atol=0)
    assert all(view.data_ptr() % view.itemsize == 0 for view in views.values())


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_file_that_is_cut_short_while_it_is_loaded_is_named(tmp_path, size):
    path = saved(tmp_path, {"norm.weight": torch.ones(size)})
    [stored] = tensors_in(path)
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(TransomError, match=r"cannot read norm\.weight from .*model\.safetensors"):
        stored.view()


@pytest.mark.parametrize("fields", [{"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}, ["F32", [1], [0, 4]]])
def test_a_header_that_does_not_describe_its_file_is_refused(tmp_path, fields):
    header = json.dumps({"a": fields}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(TransomError, match="not a valid safetensors file"):
        tensors_in(tmp_path / "model.safetensors")


def stacked_experts():
    return {
        "mlp.experts.gate_up_proj": torch.randn(2, 2 * SIZE, SIZE).bfloat16(),
        "mlp.experts.down_proj": torch.randn(2, SIZE, SIZE).bfloat16(),
    }


def gpt_oss_experts():
    shapes = {"gate_up_proj": (2, 2 * SIZE, SIZE // 32), "down_proj": (2, SIZE, SIZE // 32)}
    blocks = {f"mlp.experts.{name}_blocks": noise.random_bytes(*shape, 16) for name, shape in shapes.items()}
    return blocks | {f"mlp.experts.{name}_scales": noise.random_bytes(*shape) for name, shape in shapes.items()}


QUARTER = slice(SIZE // 4, SIZE // 2)
# Each has a format, its tensors if they are stacked, their layout, and the bytes for a weight that a rank must read.
LAYOUTS = {
    "wide": (noise.wide, None, {}, 2),
    "fp8": (noise.fp8, None, {}, 1),
    "nvfp4": (noise.nvfp4, None, {}, 4.5 / 8),
    "int4": (noise.int4, None, {}, 4.5 / 8),
    "mxfp4": (noise.mxfp4, None, {}, 4 / 8 + 4 / 32),  # These scales are few enough to be read whole.
    "awq": (noise.awq, None, {}, 4 * 4.156 / 8),  # It is transposed, so all of it is read.
    "stacked": (noise.wide, stacked_experts, {}, 2),
    "interleaved": (noise.wide, gpt_oss_experts, {"is_interleaved": True}, 2 * 4.25 / 8),
}


@pytest.mark.parametrize("rows", [QUARTER, torch.arange(SIZE)[QUARTER].flip(0)], ids=["slice", "indices"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_footprint_of_a_cut_is_all_that_it_needs_and_no_more(tmp_path, name, rows):
    linear, stacked, layout, bytes_for_a_weight = LAYOUTS[name]
    path = saved(tmp_path, stacked() if stacked else separate_experts(linear, 2))
    expert = open_experts(opened(path, linear, **layout), "mlp.experts", 2, NAMES[:2], SIZE, SIZE)[1]
    cut = expert.up[1].take_rows(rows)
    extents = list(cut.footprint.extents())
    assert sum(extent.size for extent in extents) == pytest.approx(SIZE**2 / 4 * bytes_for_a_weight, rel=0.01)

    expected = cut.plain().clone()
    scalars = [stored.extent for stored in tensors_in(path) if not stored.shape]
    content = np.fromfile(path, np.uint8)
    only_the_footprint = np.zeros_like(content)
    for _, start, size in extents + scalars:
        only_the_footprint[start : start + size] = content[start : start + size]
    only_the_footprint.tofile(path)
    assert cut.plain().equal(expected)


EXPERTS = 8


def load_a_rank(path):
    """The fourth of eight."""
    backend = TorchBackend(torch.device("cpu"), torch.float32)
    shard = Shard(opened(path, noise.fp8), backend, torch.float32, Ranks(3, 8), SIZE, tokens_per_block=4)
    return load_moe(shard, MoeSpec(EXPERTS, 2, SIZE, "silu", renormalize=True), "mlp")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """An MoE, and then one that drafts tokens."""
    content = separate_experts(noise.fp8, EXPERTS) | {"mlp.gate.weight": torch.ones(EXPERTS, SIZE)}
    return saved(tmp_path_factory.mktemp("moe"), content | {f"mtp.{name}": each for name, each in content.items()})


def cached_bytes(path):
    content = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(content) // mmap.PAGESIZE), np.uint8)
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in (content, pages)]
    assert ctypes.CDLL(None).mincore(addresses[0], ctypes.c_size_t(len(content)), addresses[1]) == 0
    return np.count_nonzero(pages & 1) * mmap.PAGESIZE


def test_a_rank_reads_its_own_rows_from_the_disk_and_the_pages_of_its_columns(moe):
    with moe.open() as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(moe):
        pytest.skip("this file system keeps its files in memory")
    load_a_rank(moe)
    # An eighth of gate and up, and all of down. Opening the file reads as much of its start as the disk is set to.
    needed = EXPERTS * SIZE**2 * (2 / 8 + 1)
    assert cached_bytes(moe) < 1.25 * needed


def test_several_experts_are_read_at_once(moe, monkeypatch):
    together = threading.Barrier(EXPERTS, timeout=PATIENCE_SECONDS)
    arrivals = []
    monkeypatch.setattr(read_ahead, "_cache", lambda _: arrivals.append(together.wait()))
    load_a_rank(moe)
    assert len(arrivals) == EXPERTS * len(NAMES) * 2  # codes and scales


def test_a_header_is_parsed_once_and_nothing_of_the_file_is_kept(moe, monkeypatch):
    opens = []
    safe_open = tensors.safe_open
    monkeypatch.setattr(tensors, "safe_open", lambda *given: opens.append(given) or safe_open(*given))
    _loaded = load_a_rank(moe)
    assert len(opens) == 1
    assert str(moe) not in Path("/proc/self/maps").read_text()
    assert str(moe) not in [file.path for file in psutil.Process().open_files()]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("read-ahead")]
