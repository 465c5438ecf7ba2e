"""Printing, figures as text, and the ``--json`` option."""

import argparse
import json
import os
from pathlib import Path

from gpucomm._base.text import printable


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def figure_text(value: float) -> str:
    """Three significant digits or more, and never an exponent."""
    decimals = sum(value < bound for bound in (99.95, 9.995, 0.9995, 0.09995, 0.009995))
    return f"{value:.{decimals}f}"


def time_text(seconds: float) -> str:
    if seconds < 999.5e-6:
        return f"{figure_text(seconds * 1e6)} us"
    return f"{figure_text(seconds * 1e3)} ms" if seconds < 0.9995 else f"{figure_text(seconds)} s"


def writable_file(text: str) -> Path:
    # Checked up front, so that a long run is not lost at its end.
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text!r}")
    return path


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=writable_file, metavar="FILE", help="also write the results to this file"
    )


def write_json(path: Path | None, results: object) -> None:
    if path is not None:
        path.write_text(json.dumps(results, indent=1) + "\n")
