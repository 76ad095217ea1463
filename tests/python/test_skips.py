"""The list of skipped tests at the end of `./run test`."""

import subprocess
import sys

from conftest import ROOT

GOOGLETEST_REPORT = """<testsuites><testsuite name="Gpu">
<testcase name="Runs" status="run" result="completed" classname="Gpu"/>
<testcase name="Adds" status="run" result="skipped" classname="Gpu">
<skipped message="a.cpp:3&#x0A;there is no GPU&#x0A;"/></testcase>
<testcase name="DISABLED_Old" status="notrun" result="suppressed" classname="Gpu"/>
</testsuite></testsuites>"""


def test_skips_are_named_and_fail_unless_they_are_expected(tmp_path):
    def run(*args):
        return subprocess.run([sys.executable, *args], cwd=tmp_path, capture_output=True, text=True, timeout=120)

    (tmp_path / "device.xml").write_text(GOOGLETEST_REPORT)
    (tmp_path / "test_a.py").write_text("import pytest\ndef test_ok(): pass\ndef test_b(): pytest.skip('no browser')")
    assert run("-m", "pytest", "test_a.py", "--junitxml=python.a.xml").returncode == 0

    script = [ROOT / "scripts" / "skips.py", "."]
    listed = run(*script)
    assert listed.returncode == 0
    assert listed.stdout.strip().split("\n  ") == [
        "Skipped tests: 3",
        "device Gpu.Adds: there is no GPU",
        "device Gpu.DISABLED_Old: disabled",
        "python.a test_b: no browser",
    ]

    (tmp_path / "expected").write_text("# A comment\n\ndevice Gpu.*\n")
    failed = run(*script, "expected")
    assert failed.returncode == 1
    assert failed.stdout.endswith("does not list: 1\n  python.a test_b: no browser\n")
    (tmp_path / "expected").write_text("device Gpu.*\npython.*: no browser\n")
    assert run(*script, "expected").returncode == 0
