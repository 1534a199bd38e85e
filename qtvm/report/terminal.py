"""A run's and a sweep's figures in the terminal."""

import os
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qtvm.report import formats, tables, verdict
from qtvm.report.comparison import Comparison
from qtvm.report.records import Result


def print_run(result: Result, folder: Path) -> None:
    console = _console()
    console.print()
    for warning in result["warnings"]:
        console.print(f"Warning: {warning}\n", style="bold red", soft_wrap=True)
    console.print(f"{result['model']['title']} on {formats.conditions(result)}", style="bold")
    table = _table(padding=1)
    table.add_column()
    for engine in result["engines"]:
        table.add_column(formats.engine_title(result, engine), justify="right")
    for title, cells in tables.engine_columns(result).items():
        table.add_row(title, *map(_text, cells))
    console.print("", table, "")
    for headline in verdict.headlines(result):
        detail = f" ({headline.detail})" if headline.detail else ""
        console.print(Text.assemble(f"{headline.title}: ", (headline.value, "bold"), detail))
    console.print()
    for note in verdict.notes(result):
        console.print(note, style="dim", soft_wrap=True)
    console.print(f"Report: {_shown(folder / 'report.html')}", soft_wrap=True)


def print_summary(comparison: Comparison, folder: Path) -> None:
    console, table = _console(), _table(padding=0)
    columns = tables.run_columns(comparison)
    # A word of each title on a line, so that a usual sweep fits in 80 columns.
    for title in ("Run", *comparison.varied.values()):
        table.add_column(title.replace("_", "\n"), overflow="fold")
    for title in columns:
        table.add_column(title.replace(" ", "\n"), justify="right", overflow="fold")
    for row in comparison.rows:
        mark = "x" if row.record.result is None else "!" if row.warnings else ""
        cells = (_text(column[row.number]) for column in columns.values())
        table.add_row(
            Text.assemble(f"{row.number} ", (mark, "red")), *row.settings.values(), *cells
        )
    console.print("", table, "")
    if any(row.warnings for row in comparison.rows):
        console.print("!: agrees badly with float, or is slower. Its report names the layers.")
    if comparison.is_mixed:
        console.print("The runs differ in machine or data: compare only those with like letters.")
        for kind, letters in (("Machine", comparison.machines), ("Data", comparison.datasets)):
            for description, letter in letters.items():
                console.print(f"  {kind} {letter}: {description}")
    for row in comparison.rows:
        if row.record.result is None:
            failure = f"Run {row.number} failed ({row.record.command}): {row.record.error}"
            console.print(failure, style="red", soft_wrap=True)
    console.print(f"Summary: {_shown(folder / 'summary.html')}", soft_wrap=True)


def _console() -> Console:
    # Names come from users, so brackets and colons in them are not markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a log file has no right margin
        console.width = 240
    return console


def _table(padding: int) -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, padding))


def _text(cell: tables.Cell) -> Text:
    figure, remark = cell
    return Text.assemble((f"({remark}) " if remark else "", "dim"), figure)


def _shown(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)
