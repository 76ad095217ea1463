"""skips.py REPORTS [EXPECTED]: counts and names the skipped tests in a folder of JUnit reports.

CTest shows a program that skipped some of its tests as passed. With EXPECTED, a file of shell patterns, the status is 1
if a skip matches none of them.
"""

import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree


def skips_in(report: Path) -> Iterator[str]:
    """Yields "PROGRAM TEST: REASON" for each skip of GoogleTest's or pytest's."""
    from_pytest = report.name.startswith("python.")
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name") if from_pytest else f"{case.get('classname')}.{case.get('name')}"
        if (skipped := case.find("skipped")) is not None:
            message = skipped.get("message", "")
            reason = message if from_pytest else message.partition("\n")[2]  # after the file and line
            yield f"{report.stem} {name}: {' '.join(reason.split())}"
        elif case.get("status") == "notrun":
            yield f"{report.stem} {name}: disabled"


def main(reports: Path, expected: Path | None = None) -> int:
    files = sorted(reports.glob("*.xml"))
    if not files:
        return 0
    skips = [skip for report in files for skip in skips_in(report)]
    print(f"\nSkipped tests: {len(skips)}", *skips, sep="\n  ")
    if expected is None:
        return 0
    patterns = [line for line in expected.read_text().splitlines() if line and not line.startswith("#")]
    unexpected = [skip for skip in skips if not any(fnmatchcase(skip, pattern) for pattern in patterns)]
    if unexpected:
        print(f"\nSkips that {expected} does not list: {len(unexpected)}", *unexpected, sep="\n  ")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
