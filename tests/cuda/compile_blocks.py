"""Compiles the block kernels for a named GPU, as our own launches would, and reads the result.

Run by test_blocks.py, since Triton cannot compile in a process that has its interpreter on.
"""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from workbench.backends import rules
from workbench.backends.triton import block_kernels, block_products

POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
POINTERS |= {torch.int32: "*i32", torch.uint8: "*u8"}
NAMES = "gather_tiles", "list_tiles", "multiply", "sample_gradient"
KERNELS = {name: getattr(block_kernels, name) for name in NAMES}
SHARED_KB = {80: 99, 90: 227, 100: 227}  # sm_86 and sm_89 run what sm_80 does
INSTRUCTIONS = {80: r"mma\.sync", 90: r"wgmma\.mma_async", 100: r"tcgen05\.mma"}


class Compiler:
    """Stands in for a kernel, and specialises it on its arguments as Triton's launcher does."""

    def __init__(self, kernel, arch):
        self.kernel, self.arch, self.compiled = kernel, arch, None

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **constants):
        options = {key: constants.pop(key) for key in list(constants) if key.islower()}
        types, hints = dict.fromkeys(self.kernel.arg_names, "constexpr"), {}
        for parameter, value in zip(self.kernel.params, arguments, strict=False):
            is_tensor, special = isinstance(value, torch.Tensor), not parameter.do_not_specialize
            if not is_tensor and special and value == 1:
                constants[parameter.name] = 1
                continue
            types[parameter.name] = POINTERS[value.dtype] if is_tensor else "i32"
            if is_tensor or (special and value % 16 == 0):
                hints[(parameter.num,)] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, types, constants, hints)
        self.compiled = triton.compile(source, GPUTarget("cuda", self.arch, 32), options)


def check(arch, side, dtype, rows, columns):
    for name, kernel in KERNELS.items():
        setattr(block_kernels, name, Compiler(kernel, arch))
    weight, x, dy = (torch.empty(shape) for shape in ((rows, columns), (8, columns), (8, rows)))
    x, dy = x.to(dtype), dy.to(dtype)
    block_products.multiply(x, block_products.pack(weight, side, dtype), None)
    block_products.sampled_gradient(dy, x, weight.bool(), side, torch.float32)
    for name in ("multiply", "sample_gradient"):
        compiled, what = getattr(block_kernels, name).compiled, (name, side, dtype, rows)
        ptx = compiled.asm["ptx"]
        # wgmma and tcgen05 take no fewer than 64 rows.
        small = name == "sample_gradient" and side == 32
        assert re.search(INSTRUCTIONS[80 if small else arch], ptx), what
        assert compiled.metadata.shared <= SHARED_KB[arch] * 1024, what
        if rows % 16 == 0:  # both operands are fetched ahead, into several buffers each
            buffers = re.findall(r"local_alloc.*memdesc<[2-9]x\d+x\d+xb?f16", compiled.asm["ttgir"])
            assert len(buffers) == 2 and "cp.async.cg" in ptx, what
    print(f"sm_{arch}, {side}x{side}, {dtype}")


if __name__ == "__main__":
    for side in rules.SIDES:
        check(90, side, torch.bfloat16, 1024, 512)
    check(80, 128, torch.bfloat16, 1024, 512)  # the most shared memory
    check(80, 32, torch.float16, 1, 33)  # Triton makes a constant of a 1
    check(100, 64, torch.bfloat16, 1024, 512)
