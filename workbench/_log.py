"""What the library tells its user, through the logger `workbench`. Raise its level for quiet."""

import logging
import sys


class _Console(logging.Handler):
    """Looks its stream up for each line, since a notebook or a test may have replaced it."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.name == results.name else sys.stderr
        print(self.format(record), file=stream, flush=True)


notices = logging.getLogger("workbench")  # to stderr
results = notices.getChild("results")  # to stdout
notices.setLevel(notices.level or logging.INFO)
notices.addHandler(_Console())
notices.propagate = False  # or an application with a handler of its own would show each line twice
