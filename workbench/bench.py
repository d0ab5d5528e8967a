"""Times our kernels beside dense torch: `python -m workbench.bench`. See docs/performance.md."""

from workbench._command import run_and_exit
from workbench.benchmarks.command import bench_command

if __name__ == "__main__":
    run_and_exit(bench_command)
