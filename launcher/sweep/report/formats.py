"""A report as Markdown and as CSV."""

import csv
import io
import re
import textwrap

from launcher.sweep.report.document import TO_DEPLOY, Document
from launcher.sweep.report.model import Report


def markdown(document: Document) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.splitlines()))

    deploy = [TO_DEPLOY, textwrap.indent(document.deploy, "    ")] if document.deploy else []
    blocks = [plain(document.answer), *deploy, plain(document.headline)]
    for title, header, rows in document.tables:
        lines = [f"| {' | '.join(map(plain, row))} |" for row in (header or [""], *rows)]
        lines.insert(1, "|---" * len(rows[0]) + "|")
        blocks.append("\n".join([f"## {plain(title)}", "", *lines]))
    return "\n\n".join(blocks)


def as_csv(report: Report) -> str:
    """Return one row for each cell. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    fixed = ["arm", "round", "concurrency", "input_tokens", "run_id", "ok", "reason"]
    fixed += [axis for axis in ("output_tokens", "request_rate") if any(cell.get(axis) for cell in report.cells)]
    metrics = sorted({name for cell in report.cells for name in cell["metrics"]})
    rows = [[*map(cell.get, fixed), *map(cell["metrics"].get, metrics)] for cell in map(report.labelled, report.cells)]
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in ([*fixed, *metrics], *rows))
    return text.getvalue()
