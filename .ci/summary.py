"""`summary.py FOLDER` prints CI's last lines: each phase's time, and then each skipped test."""

import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def phase_lines(table: Path) -> Iterator[str]:
    phases = [line.split("\t") for line in table.read_text().splitlines()] if table.exists() else []
    total = sum(int(seconds) for _, seconds, _ in phases)
    for name, seconds, code in [*phases, ("in all", str(total), "0")]:
        minutes, rest = divmod(int(seconds), 60)
        yield f"{minutes:3}:{rest:02}  {name}{'' if code == '0' else ': FAILED'}"


def skipped_tests(report: Path) -> Iterator[str]:
    for case in ElementTree.parse(report).iter("testcase"):
        if (skipped := case.find("skipped[@type='pytest.skip']")) is not None:
            file = case.get("classname", "").replace(".", "/")
            yield f"SKIPPED {file}.py::{case.get('name')}: {skipped.get('message')}"


def main(folder: Path) -> None:
    skipped = {line for report in folder.glob("*.xml") for line in skipped_tests(report)}
    # A compilation that was left out is the largest gap in a green run, so those come last.
    in_order = sorted(skipped, key=lambda line: ("libtpu" in line, line))
    print("== summary", *phase_lines(folder / "phases.tsv"), *in_order, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
