"""Release 0.1.0, unpacked from the repository's history, to compare with and to upgrade from."""

import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

from tests.services.install import get_cached_directory

RELEASE_COMMIT = "10886c8"


def unpack_release():
    """Return its directory. Raises `CalledProcessError` in a checkout without that commit."""

    def extract(directory):
        command = ["git", "-C", Path(__file__).parent.parent, "archive", RELEASE_COMMIT]
        with tarfile.open(fileobj=BytesIO(subprocess.check_output(command))) as archive:
            archive.extractall(directory, filter="data")

    return get_cached_directory(f"release-{RELEASE_COMMIT}", extract)


def get_release_repository():
    """Return the release's model repository, or skip the test in a checkout without its commit."""
    try:
        return unpack_release() / "model_repo"
    except subprocess.CalledProcessError:
        pytest.skip("the checkout lacks the release's commit")


def build_release_command(setup_code="pass"):
    """Return the words that stand for `cityahead`. `setup_code` runs first."""
    code = f"import sys; sys.path.insert(0, {str(unpack_release())!r}); {setup_code}"
    return [sys.executable, "-c", f"{code}; from pipeline.cli.main import main; main()"]
