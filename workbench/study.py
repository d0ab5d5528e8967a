"""Runs a study: `python -m workbench.study experiments/NAME`. See docs/studies.md."""

from workbench._command import run_and_exit
from workbench.studies.command import study_command

if __name__ == "__main__":
    run_and_exit(study_command)
