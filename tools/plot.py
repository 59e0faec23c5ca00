"""Draws the README's plot from the tables of `docs/performance.md`.

python tools/plot.py docs/speed.svg
"""

import re
import statistics
from pathlib import Path

import matplotlib
import typer
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"


def suites() -> list[tuple[list[str], list[float]]]:
    """Each row of the first table, with the speeds in its own table. Those follow in order."""
    summary, *tables = (
        [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]
        for text in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE)
    )
    return [
        (row, [float(case[-1].removesuffix("x")) for case in table])
        for row, table in zip(summary, tables, strict=False)
    ]


def save(figure: Figure, picture: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "the same file each time"})
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


def main(picture: Path) -> None:
    figure = Figure(figsize=(8.4, 6.4), layout="constrained")
    axes, labels = figure.subplots(), []
    for line, ((work, peers, mean, *_), speeds) in enumerate(suites()):
        colors = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds]
        axes.scatter(speeds, [line] * len(speeds), s=26, c=colors, alpha=0.5, linewidths=0)
        axes.scatter(statistics.geometric_mean(speeds), line, s=260, c="black", marker="|")
        axes.text(3.32, line, mean, va="center", weight="bold")
        labels.append(f"{work}\nbeside {peers.replace('`', '')}")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(labels)), labels, fontsize=8.5)
    axes.set(xlim=(0.65, 3.3), xlabel="Speed on an H100: each case, and their geometric mean")
    axes.xaxis.set_major_formatter("{x:.1f}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    save(figure, picture)


if __name__ == "__main__":
    typer.run(main)
