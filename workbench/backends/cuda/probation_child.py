"""The process that probation.py starts: tests one back end, and prints one line of JSON."""

import json
import os
import signal
import sys

from workbench._errors import BackendError
from workbench.backends.cuda import loading, probation
from workbench.native.gpu import Gpu


def main(subject: str, index: str, name: str, seconds: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(seconds))  # in case the parent is killed first
    try:
        answer = _answer(subject, Gpu(int(index)), name)
    except Exception as error:
        answer = {"trouble": f"{type(error).__name__}: {' '.join(str(error).split())[-600:]}"}
    print(f"\n{probation.MARK}{json.dumps(answer)}", flush=True)
    os._exit(0)  # a damaged CUDA context may hang as it is torn down


def _answer(subject: str, gpu: Gpu, name: str) -> dict[str, object]:
    if gpu.name != name:
        return {"trouble": f"a new process finds {gpu.name} in place of {name}"}
    backend = loading.SUBJECTS[subject].load(gpu)
    try:
        loading.test_here(backend, gpu)
    except BackendError as error:
        # A refused allocation, or an error passed on from a compiler, says nothing of a kernel.
        if error.__context__ is not None or "out of memory" in str(error):
            raise
        return {"wrong": str(error)}
    return {"passed": True}


if __name__ == "__main__":
    main(*sys.argv[1:])
