"""The ``--plot`` option, which draws a benchmark's results as its JSON holds them."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from gpucomm._cli import output

_FORMATS = (".png", ".svg", ".pdf")
_LABELS = ("face", "step", "value", "size")

Row = dict[str, Any]


def _picture_file(text: str) -> Path:
    if Path(text).suffix.lower() not in _FORMATS:
        raise argparse.ArgumentTypeError(f"expected a name that ends in {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib: run pip install 'gpucomm[plot]'")
    return output.writable_file(text)


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", type=_picture_file, metavar="FILE", help="also draw the times; needs matplotlib"
    )


def draw(path: Path | None, results: dict[str, Any]) -> None:
    """One panel for each kind of work."""
    if path is None:
        return
    from matplotlib.figure import Figure  # unlike pyplot, it looks for no display

    panels: dict[str, list[Row]] = {}
    for row in results["rows"]:
        if row.get("seconds"):
            panels.setdefault(row.get("work", ""), []).append(row)
    columns = 1 if len(panels) < 2 else 2
    lines = max(-(-len(panels) // columns), 1)
    figure = Figure(figsize=(4 + 4 * columns, 1.5 + 3.5 * lines), layout="constrained")
    figure.suptitle("\n".join(results["heading"]), fontsize="medium")
    for number, (work, rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, number, title=work, yscale="log")
        _draw_panel(axes, rows)
    figure.savefig(path)


def _draw_panel(axes: Any, rows: list[Row]) -> None:
    key = next(key for key in _LABELS if key in rows[0])
    by_size = key == "size" and len(rows) > 1
    places = [row["size"] for row in rows] if by_size else list(range(len(rows)))
    for name in rows[0]["seconds"]:
        lower, median, upper = (
            [row["seconds"][name][statistic] * 1e6 for row in rows]
            for statistic in ("lower_quartile", "median", "upper_quartile")
        )
        (line,) = axes.plot(places, median, "o-" if by_size else "o", label=name, markersize=4)
        axes.vlines(places, lower, upper, color=line.get_color())
    if by_size:
        axes.set_xscale("log", base=2)
    axes.set_xticks(places, [_label(row) for row in rows], rotation=45, ha="right")
    axes.set_ylabel("microseconds: median and quartiles")
    axes.grid(alpha=0.3)
    axes.legend()


def _label(row: Row) -> str:
    words = {key: row[key] for key in _LABELS if key in row}
    if "size" in words:
        words["size"] = output.size_text(words["size"])
    return ", ".join(map(str, words.values()))
