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


def suites() -> list[tuple[dict[str, str], list[dict[str, str]]]]:
    """Each row of the first table, with the rows of its own table. Those follow in order."""
    tables = []
    for text in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE):
        heads, _, *rows = (line.split("|")[1:-1] for line in text.splitlines())
        tables.append(
            [{h.strip(): x.strip(" *") for h, x in zip(heads, row, strict=True)} for row in rows]
        )
    return list(zip(tables[0], tables[1:], strict=False))


def speeds_of(cases: list[dict[str, str]], race: str) -> list[float]:
    return [float(case[race].removesuffix("x")) for case in cases]


def save(figure: Figure, picture: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "the same file each time"})
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


def main(picture: Path) -> None:
    figure = Figure(figsize=(8.4, 6.4), layout="constrained")
    axes, labels = figure.subplots(), []
    for line, (suite, cases) in enumerate(suites()):
        speeds = speeds_of(cases, "Apart")
        colors = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds]
        axes.scatter(speeds, [line] * len(speeds), s=26, c=colors, alpha=0.5, linewidths=0)
        axes.scatter(statistics.geometric_mean(speeds), line, s=260, c="black", marker="|")
        axes.text(3.32, line, suite["Apart"], va="center", weight="bold")
        labels.append(f"{suite['Work']}\nbeside {suite['Beside'].replace('`', '')}")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(labels)), labels, fontsize=8.5)
    caption = "Speed on an H100, with another kernel between calls:\neach case, and their mean"
    axes.set(xlim=(0.65, 3.3), xlabel=caption)
    axes.xaxis.set_major_formatter("{x:.1f}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    save(figure, picture)


if __name__ == "__main__":
    typer.run(main)
