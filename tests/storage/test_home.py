"""A typical container account: a uid without a name, a read-only installation and no writable home directory."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import wikikg_scale
from wikikg_scale.storage.home import get_private_temporary_directory

UNSHARE_AS_UNNAMED_USER = ["unshare", "--map-user=54321", "--keep-caps", "--mount"]
REMOUNT_READ_ONLY = 'mount --bind "$1" "$1" && mount -o remount,bind,ro "$1" && shift && exec "$@"'
PREPARE_SCRIPT = """
import getpass, numba, wikikg_scale.graph.negatives
from wikikg_scale.data.prepare import prepare
print(getpass.getuser(), prepare([("a", "r", "b")]).directory)
"""


def test_unnamed_user_without_home_can_use_read_only_install(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_AS_UNNAMED_USER, "true"], check=False).returncode:
        pytest.skip("needs user and mount namespaces")
    install = tmp_path / "install"
    shutil.copytree(Path(wikikg_scale.__file__).parent, install / "wikikg_scale", ignore=lambda *_: ["__pycache__"])
    environment = {"PATH": os.environ["PATH"], "HOME": install, "PYTHONPATH": install, "TMPDIR": tmp_path}
    command_line = [
        *UNSHARE_AS_UNNAMED_USER,
        "sh",
        "-c",
        REMOUNT_READ_ONLY,
        "sh",
        install,
        sys.executable,
        "-c",
        PREPARE_SCRIPT,
    ]
    process = subprocess.run(command_line, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(f"uid54321 {tmp_path}/wikikg-scale-54321/cache/")


def test_world_writable_temporary_directory_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    default_directory = get_private_temporary_directory()
    assert get_private_temporary_directory() == default_directory
    default_directory.chmod(0o777)
    assert get_private_temporary_directory() != default_directory
