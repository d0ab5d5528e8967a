"""The steps of `make gpu-check`, by part. Those of tests come from what pytest collects."""

import itertools
import re
import shlex
import sys

from tests.bare.runner import Benchmark, Pytest, Step
from tests.processes import CHECKOUT
from workbench.native import toolkit

OF_TESTS = ("cusparselt", "general", "cutlass")
PARTS = {
    "cusparselt": "that back end's tests",
    "general": "the tests of no one tensor-core back end, such as the Triton kernels'",
    "cutlass": "that back end's tests",
    "sanitizers": "our kernels and the parity program, under compute-sanitizer",
    "figures": "the timings that have a target on an H100, but for the experiments'",
    "experiments": "each shipped experiment's step with backend=auto",
    "comparisons": "the other timings: packing, activations and cuSPARSELt",
    "graphs": "only on request, since it compiles for minutes: the step's time in CUDA graphs",
}
USUAL = [part for part in PARTS if part != "graphs"]
WITHOUT_A_BUILD = ("cusparselt", "general")
SELF_TESTS = {"hooks": "general", "triton": "general", "cusparselt": "cusparselt"}
ON_GPU = {"WORKBENCH_TEST_GPU": "1"}
_TESTS_IN_A_STEP, _COMPILING_TESTS_IN_A_STEP = 40, 2
_TIMINGS = {
    "figures": [("cutlass", "forward patterns step layer"), ("triton", "blocks")],
    "experiments": [("auto", "auto")],
    "comparisons": [
        ("cutlass", "pack activation"),
        ("cusparselt", "forward layer patterns step"),
    ],
    "graphs": [("cutlass", "graphs")],
}
_SANITIZED = "any_layout|cannot_see|semi_sparse_linear.*257|the_estimate"


def gpu_test_files(root=CHECKOUT):
    """Those that may hold a GPU test. Others import what a bare machine lacks, such as W&B."""

    def speaks_of_one(path):
        return path.exists() and re.search(r"mark\.gpu\b|tests\.cuda\b", path.read_text())

    files = sorted((root / "tests").rglob("test_*.py"))
    return [
        str(path.relative_to(root))
        for path in files
        if any(map(speaks_of_one, [path, *(own / "conftest.py" for own in path.parents)]))
    ]


def collection(name, marks, files, environment):
    command = ["--collect-only", "--continue-on-collection-errors", "-m", marks, *files]
    return Pytest(name, command, environment=environment)


def collected(step):
    return [test for test, status in step.statuses.items() if status == "collected"]


def part_of(test):
    """By the back end among its parameters."""
    words = re.split(r"\W+", test.partition("[")[2])
    return next((name for name in ("cutlass", "cusparselt") if name in words), "general")


def steps_of_tests(part, tests, environment=ON_GPU):
    """Each within one file, so that a fault costs few tests, with the slowest first."""

    def kind(test):
        return not re.search("compile|test_graphs", test), test.partition("::")[0]

    steps = []
    for (quick, file), group in itertools.groupby(sorted(tests, key=kind), kind):
        own, most = list(group), _TESTS_IN_A_STEP if quick else _COMPILING_TESTS_IN_A_STEP
        for first in range(0, len(own), most):
            name = f"{part} {len(steps) + 1}: {file}"
            steps.append(Pytest(name, [], part, environment, tests=own[first : first + most]))
    return steps or [Step(f"{part}: tests", part=part, cannot="no test was collected")]


def sanitizer_steps(tests):
    # pip's copy lacks the launcher, and can start no program.
    sanitizer = toolkit.find_tool("compute-sanitizer", from_pip=False)
    cannot = None if sanitizer else "compute-sanitizer was not found"
    chosen = [test for test in tests if part_of(test) == "cutlass" and re.search(_SANITIZED, test)]
    # Without torch's allocator, each tensor has bounds of its own.
    environment = ON_GPU | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # The race check is for our own shared memory, and leaves out CUTLASS's hardware barriers.
    tools = {"memcheck": [], "racecheck": ["--kernel-name", "kns=barrier_kernel"]}
    steps = []
    for tool, only in tools.items():
        wrapper = [
            sanitizer,
            f"--tool={tool}",
            *only,
            "--error-exitcode=9",
            "--report-api-errors=no",
        ]
        why = cannot or (None if chosen else "no test was selected")
        own = {"cannot": why, "tests": chosen, "wrapper": wrapper}
        steps.append(Pytest(f"cutlass: {tool}", [], "sanitizers", environment, **own))
    # With no Python under it, the sanitizer sees every allocation and every kernel.
    wrap = ["--wrap", f"{shlex.quote(str(sanitizer))} --error-exitcode=9"] if sanitizer else []
    command = [sys.executable, "-m", "workbench.parity", "--backend", "cuda-cpp", *wrap]
    return [*steps, Step("cutlass: the parity program", command, "sanitizers")]


def timing_steps(part):
    """Each with whether it needs the build."""
    for backend, groups in _TIMINGS.get(part, ()):
        command = [sys.executable, "-m", "workbench.bench", "--backend", backend, "--rounds", 10]
        name = f"{backend}: speed of {groups.replace(' ', ', ')}"
        yield Benchmark(name, [*command, "--only", *groups.split()], part), backend == "cutlass"
