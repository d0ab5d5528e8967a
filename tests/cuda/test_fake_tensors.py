from pathlib import Path

import torch

from tests.processes import python, run

# A torch built without CUDA refuses even fake CUDA tensors until it has a device guard for them.
GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)
"""


def test_each_layer_compiles_to_one_graph_on_fake_cuda_tensors():
    libraries, home = [], Path(torch.__file__).parent
    if torch.version.cuda is None:
        Path("guard.cpp").write_text(GUARD)
        paths = f"-I{home / 'include'}", f"-L{home / 'lib'}"
        run("g++", "-std=c++20", "-shared", "-fPIC", *paths, "guard.cpp", "-lc10", "-o", "guard.so")
        libraries.append("./guard.so")
    assert python("-m", "tests.cuda.fake_tensors", *libraries).stdout == "26 traced\n"
