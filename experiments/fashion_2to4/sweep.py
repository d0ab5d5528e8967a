"""The same as `python -m workbench.study experiments/fashion_2to4`."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.argv.insert(1, str(Path(__file__).parent))
    runpy.run_module("workbench.study", run_name="__main__")
