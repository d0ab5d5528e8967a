"""Fetches a file into the cache, and only keeps it if its checksum is right."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from workbench._errors import InputError, say
from workbench._files import write_atomically


def download(url: str, md5: str, path: Path) -> None:
    """Does nothing if `path` already holds the file."""
    if path.is_file() and _md5(path.read_bytes()) == md5:
        return
    say(f"downloading {url}")
    try:  # not torch.hub.download_url_to_file, which waits for ever on a server that stalls
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
        if _md5(content) != md5:
            raise InputError(f"{url} arrived with checksum {_md5(content)}, not {md5}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot download {url} to {path.parent} ({error}).") from None


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
