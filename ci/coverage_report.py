"""Prints one table from coverage.py's figures for Python and gcov's for the C that Cython wrote."""

import argparse
import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

# For each file, whether each of its statements ran.
Lines = dict[str, dict[int, bool]]

LANGUAGES = {"Python": (".py",), "Cython": (".pyx", ".pxd"), "Total": ("",)}

# Cython heads the C of each statement with a comment that names its source line.
MARKER = re.compile(r' */\* "(.*)":(\d+)$')
# Not those that set up constants at import, which bear the lines that use the constants.
STATEMENT_FUNCTIONS = ("__pyx_f_", "__pyx_fuse_", "__pyx_pf_", "__pyx_gb_", "__pyx_lambda_")


def cython_statements(notes: Path) -> Iterator[tuple[str, int, bool]]:
    output = subprocess.run(["gcov", "--json-format", "--stdout", notes], capture_output=True)
    output.check_returncode()
    for unit in json.loads(output.stdout)["files"]:
        if not unit["file"].startswith("build/cython/"):
            continue
        counts = {
            line["line_number"]: line["count"]
            for line in unit["lines"]
            if line.get("function_name", "").startswith(STATEMENT_FUNCTIONS)
        }
        marker = None
        for number, text in enumerate(Path(unit["file"]).read_text().split("\n"), 1):
            marker = MARKER.match(text) or marker
            # Only the first line of C counts: later ones may be where other paths join.
            if marker and number in counts:
                if marker[1].startswith("gpucomm/"):
                    yield marker[1], int(marker[2]), counts[number] > 0
                marker = None
            elif text == "}":
                marker = None


def gather(python_figures: Path, build: Path) -> Lines:
    files: Lines = defaultdict(dict)
    for name, figures in json.loads(python_figures.read_text())["files"].items():
        files[name] |= dict.fromkeys(figures["executed_lines"], True)
        files[name] |= dict.fromkeys(figures["missing_lines"], False)
    for notes in build.rglob("*.gcno"):
        for name, line, has_run in cython_statements(notes):
            files[name][line] = files[name].get(line, False) or has_run
    return files


def untested(lines: dict[int, bool]) -> Iterator[str]:
    for has_run, group in groupby(sorted(lines), lines.get):
        first, *rest = group
        if not has_run:
            yield f"{first}-{rest[-1]}" if rest else str(first)


def summary(name: str, outcomes: list[bool]) -> str:
    return f"{name:<44}{sum(outcomes):>6} of {len(outcomes):<6}{sum(outcomes) / len(outcomes):7.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python_figures", type=Path, help="from 'coverage json'")
    parser.add_argument("build", type=Path, help="the folder with GCC's counters")
    files = gather(**vars(parser.parse_args()))
    if absent := [str(path) for path in Path("gpucomm").rglob("*.pyx") if str(path) not in files]:
        raise SystemExit(f"there are no figures for {', '.join(absent)}")
    for name, lines in sorted(files.items()):
        if not all(lines.values()):
            print(summary(name, list(lines.values())), " ".join(untested(lines)))
    print()
    for title, endings in LANGUAGES.items():
        outcomes = [ran for name in files if name.endswith(endings) for ran in files[name].values()]
        if not any(outcomes):
            raise SystemExit(f"no line of {title} was counted")
        print(summary(title, outcomes))


if __name__ == "__main__":
    main()
