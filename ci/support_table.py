#!/usr/bin/env python3
"""Writes the support table in docs/from-mpi4py.md, from gpucomm/_comm/methods.py."""

import argparse
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "from-mpi4py.md"
START, END = "<!-- ci/support_table.py writes from here. -->\n", "<!-- To here. -->\n"
SECTIONS = {"Communicators": "COMMUNICATOR", "Requests": "REQUEST", "Messages": "MESSAGE"}


def tables() -> str:
    # By its path, so that this needs no build.
    methods = runpy.run_path(str(ROOT / "gpucomm" / "_comm" / "methods.py"))
    lines = []
    sections = {title: methods[name] for title, name in SECTIONS.items()}
    sections |= {f"`{name}`": table for name, table in methods["OTHER_CLASSES"].items()}
    for title, table in (sections | {"Functions": methods["FUNCTIONS"]}).items():
        lines += ["", f"### {title}", "", "| Support | Methods |", "|---|---|"]
        for policy in methods["Policy"]:
            if names := [f"`{name}`" for name, its in table.items() if its is policy]:
                lines.append(f"| {policy.value} | {', '.join(names)} |")
    return "\n".join([*lines, "", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if it is stale")
    options = parser.parse_args()
    page = PAGE.read_text()
    fresh = page[: page.index(START)] + START + tables() + page[page.index(END) :]
    if not options.check:
        PAGE.write_text(fresh)
    elif fresh != page:
        raise SystemExit(f"{PAGE.name} is stale: run ci/support_table.py")


if __name__ == "__main__":
    main()
