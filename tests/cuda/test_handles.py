"""cuSPARSELt's handle, of which torch keeps one in each thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.cuda import host, host_cusparselt
from workbench.backends.cuda.cusparselt import CusparseltBackend


def test_a_thread_is_refused_a_second_gpu():
    def multiply_on(index):
        gpu, eye = host.HostGpu("sm_100"), torch.eye(16, dtype=torch.float16)
        gpu.device = torch.device("cuda", index)
        return torch.equal(CusparseltBackend(gpu).packed_once(eye)(eye, None), eye)

    with host_cusparselt.registered(), ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        assert one.submit(multiply_on, 0).result() and other.submit(multiply_on, 1).result()
        with pytest.raises(wb.BackendError, match="has used cuda:0, so it cannot use cuda:1"):
            one.submit(multiply_on, 1).result()
        assert one.submit(multiply_on, 0).result()
