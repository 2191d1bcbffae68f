import subprocess
import sys
from pathlib import Path

import pytest

from wikikg_scale.machine.peak import get_peak_rss

STATUS_PATH = Path("/proc/self/status")
GIGABYTE = 10**9
CHILD_SCRIPT = f"""
from wikikg_scale.machine.peak import get_peak_rss
print(get_peak_rss(), len(b"x" * {GIGABYTE // 4}), get_peak_rss())
"""


@pytest.mark.skipif(
    not STATUS_PATH.exists() or b"VmHWM" not in STATUS_PATH.read_bytes(), reason="needs VmHWM in /proc/self/status"
)
def test_peak_rss_excludes_parent_and_includes_freed_memory():
    assert len(b"x" * 2 * GIGABYTE) < get_peak_rss()
    before, allocated, after = map(int, subprocess.check_output([sys.executable, "-c", CHILD_SCRIPT]).split())
    assert before < 2 * GIGABYTE and after - before > allocated / 2


def test_peak_rss_falls_back_to_getrusage_without_vmhwm(monkeypatch):
    monkeypatch.setattr(Path, "read_bytes", lambda _: b"VmRSS: 1 kB\n")
    assert get_peak_rss() > GIGABYTE / 10
