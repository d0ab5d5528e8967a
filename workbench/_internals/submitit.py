"""The two changes that we make to submitit. Hydra's launcher gives no way to ask for either.

tests/training/test_internals.py names what a new submitit has moved.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from submitit import Job
from submitit.core.job_environment import SignalHandler
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from workbench._errors import TrainingError


@contextlib.contextmanager
def waiting_for_all() -> Iterator[None]:
    """A job whose process died gives the cause as its result. If it raised, as it does otherwise,
    Hydra's launcher would stop waiting for the others."""
    results = Job.results

    def patiently(job: Any) -> list[Any]:
        try:
            return results(job)
        except FailedJobError as error:  # its message has the traceback between two rules
            trace = str(error).rpartition("\n-----")[0] or str(error)
            cause = trace.strip().splitlines()[-1]
        except UncompletedJobError:
            cause = "its process was killed, ran out of time or could not start"
        return [f"{cause}: see {job.paths.stderr}"]

    Job.results = patiently  # type: ignore[assignment, method-assign]
    try:
        yield
    except (FailedJobError, FailedSubmissionError) as error:
        raise TrainingError(f"the jobs could not be submitted: {error}") from None
    finally:
        Job.results = results  # type: ignore[method-assign]


def time_out_only_after(seconds: float) -> None:
    """submitit takes any signal in the last fifth of a job's time, or in its last ten minutes, for
    the time limit. A job that is pre-empted then would not be requeued."""
    due = time.monotonic() + seconds
    SignalHandler.has_timed_out = lambda self: time.monotonic() >= due  # type: ignore[method-assign]
