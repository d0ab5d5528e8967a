"""The real self-test process, on the host's stand-in, with the trouble that TROUBLE names."""

import os
import signal
import sys
from pathlib import Path

import torch

from tests.cuda import host, host_cusparselt
from workbench.backends.cuda import probation_child

multiply = torch._cslt_sparse_mm


def troubled(*arguments, **options):
    match os.environ["TROUBLE"]:
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "full":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        case "wrong":
            return multiply(*arguments, **options) + 1
        case "chatter":
            os.write(1, b"\xff{not JSON, and no end of line")
    return multiply(*arguments, **options)


with Path("children").open("a") as log:
    print(os.getpid(), file=log)
torch._cslt_sparse_mm = troubled
probation_child.Gpu = lambda index: host.HostGpu("sm_100")
with host_cusparselt.registered():
    probation_child.main(*sys.argv[1:])
