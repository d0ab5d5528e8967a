"""How the CUDA build shares out its work, and what it refuses."""

import re

import pytest

import workbench as wb
from tests.processes import CHECKOUT
from workbench.native import cuda_build

GB = 2**30
WGMMA = """
#include <cstdio>

__global__ void kernel(float* y, unsigned long long a, unsigned long long b) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
               "{%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
  BETWEEN
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory");
  y[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""


@pytest.mark.parametrize(
    ("arch", "cores", "free", "parts"),
    [
        ("sm_90a", 16, 128 * GB, 5),
        ("sm_90a", 16, 25 * GB, 2),
        ("sm_90a", 16, 4 * GB, 1),
        ("sm_90a", 2, 128 * GB, 1),
        ("sm_80", 16, 25 * GB, 4),
        ("sm_80", 1, 25 * GB, 1),
    ],
)
def test_the_parts_are_bounded_by_cores_and_by_memory(arch, cores, free, parts):
    assert cuda_build.count_parts(arch, cores, free) == parts


def test_a_large_machine_gets_a_part_for_each_shape():
    tables = re.findall(
        r"kShapes\[\] = \{(.*?)\};", (CHECKOUT / "kernels/cuda/gemm.h").read_text(), re.S
    )
    most = [cuda_build.count_parts(arch, 999, 999 * GB) for arch in ("sm_90a", "sm_80")]
    assert most == [table.count("Form::") for table in tables]


@pytest.mark.cuda
def test_serialised_wgmma_fails_the_build(tmp_path):
    source, command = tmp_path / "own.cu", cuda_build.nvcc_command("sm_90a")
    source.write_text(WGMMA.replace("BETWEEN", ""))
    cuda_build.compile_object(command, source, tmp_path / "own.o")
    source.write_text(WGMMA.replace("BETWEEN", 'printf("%p", y);'))
    with pytest.raises(wb.BackendError, match="would be slow: ptxas .*wgmma"):
        cuda_build.compile_object(command, source, tmp_path / "own.o")
