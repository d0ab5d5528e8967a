"""`make gpu-wheels` gathers the wheels that a bare GPU machine lacks, and the check installs them.

Gathering needs only pip and git.
"""

import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import CHECKOUT

FOLDER = CHECKOUT / ".gpu-wheels"
MOST_BYTES, MOST_WITH_THE_TREE = 60 * 10**6, 64 * 2**20
_ONLY_AS_SOURCE = "antlr4-python3-runtime"  # pure Python, so a wheel built here serves there
_TAGS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")
_MACHINE = ["--python-version=3.12", "--implementation=cp", *(f"--platform={t}" for t in _TAGS)]


def gather():
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    wanted = [line for line in lines if line and not line.startswith("#")]
    sources = [line for line in wanted if line.startswith(_ONLY_AS_SOURCE)]
    binaries = [line for line in wanted if line not in sources]
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "wheels")
        _pip("download", "--only-binary=:all:", *_MACHINE, "--dest", draft, *binaries)
        _pip("wheel", "--wheel-dir", draft, *sources)
        size = require_small(list(draft.iterdir()), working_tree())
        shutil.rmtree(FOLDER, ignore_errors=True)  # two versions of one package would not install
        shutil.copytree(draft, FOLDER)
    print(f"{len(wanted)} wheels, {size / 1e6:.1f} MB, in {FOLDER}")


def working_tree():
    """The files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0")
    return [path for name in names if (path := CHECKOUT / name).is_file()]


def require_small(wheels, tree):
    own, rest = (sum(path.stat().st_size for path in files) for files in (wheels, tree))
    if own >= MOST_BYTES or own + rest >= MOST_WITH_THE_TREE:
        sys.exit(
            f"the wheels take {own / 1e6:.1f} MB and the working tree {rest / 1e6:.1f} MB. The "
            "wheels must stay under 60 MB, and the two together under 64 MiB."
        )
    return own


def site_for(folder, cache):
    """The same from one command to the next, since a build is cached under its headers' path."""
    names = [sys.executable, *(wheel.name for wheel in _needed(folder))]
    return cache / f"gpu-check-{hashlib.sha256(repr(names).encode()).hexdigest()[:16]}"


def install(folder, site):
    if not (wheels := _needed(folder)):
        print(f"{folder} has no wheels (see `make gpu-wheels`), so what is installed must do.")
        return
    if not site.exists():
        site.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
            draft = Path(scratch, "site")
            _pip("install", "--no-index", "--no-compile", "--target", draft, *wheels)
            draft.rename(site)
    print(f"in {site}: {', '.join(wheel.name.split('-')[0] for wheel in wheels)}")


def _needed(folder):
    """A compiled wheel is for one Python, so it gives way to the machine's own copy."""
    wheels = sorted(folder.glob("*.whl"))
    return [own for own in wheels if own.name.endswith("-any.whl") or not _is_installed(own)]


def _is_installed(wheel):
    return any(importlib.metadata.distributions(name=wheel.name.split("-")[0]))


def _pip(verb, *arguments):
    quiet = "--quiet", "--disable-pip-version-check"
    command = [sys.executable, "-m", "pip", verb, *quiet, "--no-deps", *map(str, arguments)]
    if subprocess.run(command).returncode:
        sys.exit(f"pip {verb} failed.")


if __name__ == "__main__":
    install(*map(Path, sys.argv[1:])) if sys.argv[1:] else gather()
