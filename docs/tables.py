"""Prints the manual's tables of measurements from the files that `fusedstep bench --json` wrote."""

import argparse
import json
import re
from pathlib import Path

from fusedstep.cli.bench import SUITES, chart, text
from fusedstep.cli.bench.results import Results

DOCS = Path(__file__).parent
TABLE = re.compile(r"^(<!-- table: (\S+)(?: (\S+))? -->\n).*?^(<!-- end of table -->)", re.DOTALL | re.MULTILINE)


def load(name):
    return Results.from_json(json.loads((DOCS / "measurements" / f"{name}.json").read_bytes()))


def table(name, suite=None):
    results = load(name)
    found = [section for section in results.sections if suite in (None, section.suite)]
    if len(found) != 1:
        raise ValueError(f"name one of the suites of {name}.json: {', '.join(s.suite for s in results.sections)}")
    if results.quick:
        raise ValueError(f"{name}.json is of a quick run, whose figures mean nothing")
    return f"{text.findings(found[0])}\n\nMeasured on {text.heading(results)}"


def renewed(page):
    return TABLE.sub(lambda match: f"{match[1]}\n{table(match[2], match[3])}\n\n{match[4]}", page)


def draw():
    """The speed-ups of the CPU suites that have a file of their own."""
    files = [load(f"cpu-{suite}") for suite in SUITES["cpu"] if (DOCS / "measurements" / f"cpu-{suite}.json").exists()]
    sections = [section for each in files for section in each.sections]
    machine = files[0].machine | {"cpu": " or ".join(sorted({each.machine["cpu"] for each in files}))}
    chart.draw(Results(machine, files[0].repeats, False, sections), DOCS / "images" / "speed.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", action="store_true", help="also draw images/speed.png, which needs matplotlib")
    wants_chart = parser.parse_args().chart
    for path in DOCS.glob("*.md"):
        if (new := renewed(old := path.read_text(encoding="utf-8"))) != old:
            path.write_text(new, encoding="utf-8")
    if wants_chart:
        draw()
