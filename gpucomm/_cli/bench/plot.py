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
        "--plot", type=_picture_file, metavar="FILE", help="also draw the results; needs matplotlib"
    )


def draw(path: Path | None, results: dict[str, Any]) -> None:
    """A panel of times for each kind of work, and one of rates where its rows have routes."""
    if path is None:
        return
    from matplotlib.figure import Figure  # unlike pyplot, it looks for no display

    by_work: dict[str, list[Row]] = {}
    for row in results["rows"]:
        if row.get("seconds"):
            by_work.setdefault(row.get("work", ""), []).append(row)
    panels = [
        (work, rows, shows_rates)
        for work, rows in by_work.items()
        for shows_rates in (False, True)
        if not shows_rates or {"route", "size"} <= set(rows[0])
    ]
    columns = 1 if len(panels) < 2 else 2
    lines = max(-(-len(panels) // columns), 1)
    figure = Figure(figsize=(4 + 4 * columns, 1.5 + 3.5 * lines), layout="constrained")
    figure.suptitle("\n".join(results["heading"]), fontsize="medium")
    for number, (work, rows, shows_rates) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, number, title=work, yscale="log")
        _draw_panel(axes, rows, shows_rates)
    figure.savefig(path)


def _draw_panel(axes: Any, rows: list[Row], shows_rates: bool) -> None:
    key = next(key for key in _LABELS if key in rows[0])
    by_size = key == "size" and len(rows) > 1
    places = [row["size"] for row in rows] if by_size else list(range(len(rows)))
    for name in rows[0]["seconds"]:
        lower, median, upper = (
            [_height(row, row["seconds"][name][statistic], shows_rates) for row in rows]
            for statistic in ("lower_quartile", "median", "upper_quartile")
        )
        (line,) = axes.plot(places, median, "o-" if by_size else "o", label=name, markersize=4)
        axes.vlines(places, lower, upper, color=line.get_color())
    if by_size:
        axes.set_xscale("log", base=2)
    if shows_rates:
        _mark_routes(axes, rows, places)
    axes.set_xticks(places, [_label(row) for row in rows], rotation=45, ha="right")
    axes.set_ylabel(f"{'GB/s' if shows_rates else 'microseconds'}: median and quartiles")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right" if shows_rates else "best")


def _height(row: Row, seconds: float, is_rate: bool) -> float:
    return float(row["size"]) / seconds / 1e9 if is_rate else seconds * 1e6


def _mark_routes(axes: Any, rows: list[Row], places: list[int]) -> None:
    """A line at the first size of each route, with its name along it."""
    routes = [row["route"] for row in rows]
    for place, route, earlier in zip(places, routes, [None, *routes], strict=False):
        if route != earlier:
            axes.axvline(place, color="grey", linestyle=":")
            along_top = axes.get_xaxis_transform()
            axes.text(place, 0.98, f" {route}", transform=along_top, va="top", color="dimgrey")


def _label(row: Row) -> str:
    words = {key: row[key] for key in _LABELS if key in row}
    if "size" in words:
        words["size"] = output.size_text(words["size"])
    return ", ".join(map(str, words.values()))
