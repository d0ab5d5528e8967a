"""English that every machine has: the text of `help()`, by the Python Software Foundation."""

import hashlib
from pathlib import Path

from workbench import _paths
from workbench._errors import InputError
from workbench._files import write_atomically


def python_reference() -> Path:
    """A text file in the cache."""
    from pydoc_data.topics import topics

    # Topics quote one another whole, which would put training text into validation.
    paragraphs = dict.fromkeys(p.strip() for k in sorted(topics) for p in topics[k].split("\n\n"))
    content = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs).encode()
    path = _paths.cache() / f"python-reference-{hashlib.sha256(content).hexdigest()[:8]}.txt"
    try:
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
    return path
