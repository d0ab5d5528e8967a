"""`make gpu-check` up to its first launch, with no GPU, on the Python and the packages of a bare
machine. Then the quick tests of the GPU's code, on the host's stand-in and Triton's interpreter.
"""

import importlib.util
import sys

from tests.bare import parts, session
from tests.bare.runner import Pytest

_LACKING = "hydra", "wandb", "cutlass_library", "yaml"
# Of the tests that `make test` leaves to `make cuda-check`, those that need no build.
_SLOWER = (
    "every_kernel_compiles or kernels_compile or (test_benchmark or test_graphs) and not cutlass"
)


def rehearse(runner, pool, arch):
    build = session.probe("cutlass: build", "build", arch, builds=True)
    jobs = [pool.submit(runner.run, build)]
    session.describe_machine(runner)
    runner.run(session.probe("every import", "imports"))
    files = [own for own in parts.gpu_test_files() if not own.startswith("tests/bare/")]
    runner.run(on_gpu := parts.collection("collecting", "gpu", files, parts.ON_GPU))
    for_gpu = parts.collected(on_gpu)
    for part in parts.OF_TESTS:
        count = sum(parts.part_of(test) == part for test in for_gpu)
        runner.report.say(f"a GPU would run {count} tests in the part {part}")
    quick = parts.collection("collecting for the host", "not gpu and not cuda", files, {})
    ahead = parts.collection("collecting Triton's builds and the benchmark", "cuda", files, {})
    ahead.command += ["-k", _SLOWER]
    by_file = {}
    for collection in (ahead, quick):
        runner.run(collection)
        for test in parts.collected(collection):
            by_file.setdefault(test.partition("::")[0], []).append(test)
    steps = runner.expect([Pytest(f"host: {file}", tests=own) for file, own in by_file.items()])
    for job in [*jobs, *(pool.submit(runner.run, step) for step in steps)]:
        job.result()


def main():
    options = session.parser_for("gpu-rehearsal", __doc__, seconds=3600).parse_args()
    if present := [name for name in _LACKING if importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} has {', '.join(present)}, which a bare machine lacks.")
    arch = options.arch or "sm_90a"
    return session.conduct(options, lambda runner, pool: rehearse(runner, pool, arch))


if __name__ == "__main__":
    sys.exit(main())
