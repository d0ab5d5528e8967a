"""`make gpu-check`: builds, checks and times the CUDA back ends, and writes one JSON report.

Each step is a process of its own with a time limit, because a kernel that faults takes its CUDA
context with it. It needs torch, numpy, pytest, nvcc and the CUTLASS headers, and no network.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

from tests.processes import CHECKOUT
from workbench import BackendError
from workbench.backends.cuda import choice
from workbench.native import cuda_build, gpu, toolkit
from workbench.tracking.environment import describe_environment

SUITES = {
    "eager": "test_parity and not compiled",
    "compiled": "test_parity and compiled",
    "convolutions and cases": "test_convolutions or test_estimates",
    "side stream": "test_streams and side_stream",
    "graph": "test_streams and graph",
    "training": "test_learner or test_trainer or (test_streams and not side_stream and not graph)",
}
# For an H100 in bf16: the start of a row's `work`, and the speed-up that it should show.
TARGETS = {"prune and pack bfloat16": 0.7, "product": 1.35, "SemiSparseLinear": 1.15}
TIMING_SECONDS = 90  # held back from the checks, so that a slow one cannot cost the figures


class Check:
    def __init__(self, report_path, seconds, scratch):
        self.path, self.deadline, self.scratch = report_path, time.monotonic() + seconds, scratch
        found = None if gpu.why_none() else gpu.find(torch.device("cuda"))
        self.gpu = found
        environment = {
            **describe_environment(),
            "gpu": found and found.name,
            "cuda": torch.version.cuda,
        }
        self.report = {"format": 1, "environment": environment, "steps": {}, "targets": []}

    def record(self, name, status, **details):
        self.report["steps"][name] = {"status": status, **details}
        print(f"{status:8} {name}  {details.get('reason', '')}", flush=True)

    def run(self, name, *command, reserve=0, read=dict):
        began = time.monotonic()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=CHECKOUT,
            env={**os.environ, "WORKBENCH_TEST_GPU": "1", "OMP_NUM_THREADS": "2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=max(1, self.deadline - reserve - began))
            status = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, status = process.communicate()[0], "timeout"
        seconds = round(time.monotonic() - began, 1)
        self.record(name, status, seconds=seconds, output=output[-6000:], **read())
        return status == "passed"

    def build(self, arch):
        try:
            if arch is None and self.gpu is None:
                raise BackendError(f"{gpu.why_none()}; name an architecture with --arch.")
            arch = arch or cuda_build.architecture(self.gpu.capability)
        except BackendError as error:
            self.record(
                "cutlass: build", "failed" if self.gpu is None else "skipped", reason=str(error)
            )
            return False
        return self.run("cutlass: build", sys.executable, "-m", "workbench.doctor", "--build", arch)

    def pytest(self, name, selection, *wrapper):
        results = self.scratch / f"{name}.xml"

        def read():
            cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
            problems = {
                case.get("name"): problem.get("message", "")[:300]
                for case in cases
                for problem in case
                if problem.tag in ("failure", "error")
            }
            return {"tests": len(cases), "failures": problems}

        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={results}"]
        command = [sys.executable, "-m", "pytest", "tests/cuda", "-m", "gpu", "-k", selection]
        self.run(name, *wrapper, *command, *options, reserve=TIMING_SECONDS, read=read)

    def sanitize(self, tool):
        name = f"cutlass: {tool}"
        # pip's copy lacks the launcher, and can start no program.
        if not (sanitizer := toolkit.find_tool("compute-sanitizer", from_pip=False)):
            return self.record(name, "skipped", reason="compute-sanitizer was not found")
        # Without torch's allocator, each tensor has bounds of its own. The race check is for our
        # own shared memory, and its list of kernels leaves out CUTLASS's hardware barriers.
        only = ["--kernel-name", "kns=barrier_kernel"] if tool == "racecheck" else []
        wrapper = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, f"--tool={tool}", *only]
        selection = "cutlass and (any_layout or cannot_see or (semi_sparse_linear and 257))"
        self.pytest(name, selection, *wrapper, "--error-exitcode=9", "--report-api-errors=no")

    def parity_program(self):
        """With no Python under it, the sanitizer sees every allocation and every kernel."""
        sanitizer = toolkit.find_tool("compute-sanitizer", from_pip=False)
        wrap = ["--wrap", f"{shlex.quote(str(sanitizer))} --error-exitcode=9"] if sanitizer else []
        name = f"cutlass: the parity program, {'under' if wrap else 'without'} compute-sanitizer"
        command = [sys.executable, "-m", "workbench.parity", "--backend", "cuda-cpp", *wrap]
        self.run(name, *command, reserve=TIMING_SECONDS)

    def time(self, backend):
        figures = self.scratch / f"{backend}.json"
        rows = []
        for groups in (["pack", "forward", "layer"], ["activation", "step"]):
            figures.unlink(missing_ok=True)
            command = ["workbench.bench", "--backend", backend, "--rounds", 10, "--json", figures]
            name = f"{backend}: speed of {', '.join(groups)}"
            if self.run(name, sys.executable, "-m", *command, "--only", *groups):
                rows += json.loads(figures.read_text())["speed"]
        self.report.setdefault("speed", {})[backend] = rows
        if backend == "cutlass":
            self.report["targets"] = targets(rows)

    def save(self):
        statuses = {step["status"] for step in self.report["steps"].values()}
        self.report["passed"] = statuses <= {"passed", "skipped"}
        self.path.write_text(json.dumps(self.report, indent=1))


def targets(rows):
    return [
        {key: row[key] for key in ("work", "shape", "speedup")}
        | {"h100_target": least, "met": row["speedup"] >= least}
        for row in rows
        for start, least in TARGETS.items()
        if row["work"].startswith(start)
    ]


def run_all(check, arch):
    def parity(backend):
        return [
            pool.submit(check.pytest, f"{backend}: {name}", f"{backend} and ({selection})")
            for name, selection in SUITES.items()
        ]

    with ThreadPoolExecutor(max(2, min(8, (os.cpu_count() or 2) // 2))) as pool:
        building = pool.submit(check.build, arch)
        jobs = parity("cusparselt")  # which needs no build
        if built := building.result():
            jobs += parity("cutlass")
            jobs += [pool.submit(check.sanitize, tool) for tool in ("memcheck", "racecheck")]
            jobs.append(pool.submit(check.parity_program))
        else:
            check.record("cutlass: the rest", "skipped", reason="nothing was built")
        for job in jobs:
            job.result()
    check.save()
    for backend in choice.BACKENDS if built else ["cusparselt"]:  # alone on the GPU
        check.time(backend)


def main():
    parser = argparse.ArgumentParser("make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--arch", help="build for this one, to try the flow with no GPU")
    parser.add_argument("--seconds", type=float, default=460, help="for all of it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options.report, options.seconds, Path(scratch))
        try:
            run_all(check, options.arch)
        except BaseException as error:
            check.record("the check itself", "failed", reason=repr(error))
            raise
        finally:
            check.save()
    for target in check.report["targets"]:
        print(
            "{work}, {shape}: {speedup:.2f}x; an H100's target is {h100_target}x".format(**target)
        )
    print(options.report.absolute())
    return 0 if check.report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
