import os
import signal

import pytest
import torch

from workbench import backends

# A shell starts a background job with Ctrl-C ignored, and every process of ours would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Runs are compared with references in fp32, so `trainer.precision=auto` must take it everywhere.
# This keeps torch off any bf16 instructions. Our own kernels still use them.
os.environ.update(ONEDNN_MAX_CPU_ISA="AVX512_CORE", MKL_ENABLE_INSTRUCTIONS="AVX512")
if "WORKBENCH_TEST_GPU" not in os.environ:  # which `make gpu-check` sets
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def pytest_configure(config):
    """The smallest language models are mostly embeddings, and rightly say so."""
    config.addinivalue_line("filterwarnings", "ignore:only .* weights can be pruned")


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path_factory.getbasetemp() / "wandb"))
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count until the end of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def products(monkeypatch):
    """The (tokens, in_features) of each call that reached the native product."""
    kernels, calls = backends.load_cpu().kernels, []
    product = kernels.product

    def record(x, *rest, **options):
        calls.append(tuple(x.shape))
        return product(x, *rest, **options)

    monkeypatch.setattr(kernels, "product", record)
    return calls


@pytest.fixture
def unloaded():
    """As in a new process, the CPU back end has not been looked for yet."""
    caches = (backends._load_cpu, backends._announce_fallback)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
