"""A report as one HTML page that needs nothing else."""

import base64
from html import escape

from launcher.sweep.report.document import TO_DEPLOY, Document
from launcher.sweep.report.plots import VERDICT_COLOURS, as_svg
from launcher.sweep.report.tables import Table

_CLASSES = {verdict: verdict for verdict in VERDICT_COLOURS} | {
    "pays": "better",
    "passed": "better",
    "costs": "worse",
    "failed": "worse",
    "trades quality": "worse",
    "has no effect": "same",
}
_LONG_TEXT = 32  # A cell with more characters may wrap.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.35rem; font-weight: 600; line-height: 1.35; margin-bottom: .5rem }
p { margin: .4rem 0 } p.small { color: #57606a; font-size: .9em }
.tables { display: flex; flex-wrap: wrap; gap: 0 3rem } .tables section { max-width: 100% }
h2 { font-size: 1.05rem; margin: 1.6rem 0 .3rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #d8dee4;
  white-space: nowrap }
th { color: #57606a; font-weight: 500 } td.long { white-space: normal; overflow-wrap: anywhere; min-width: 13rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 0 2rem }
img { width: 100% } code { background: #f3f4f6; padding: .2rem .4rem; border-radius: 4px; user-select: all }
@media (max-width: 40rem) { body { font-size: 13px; margin-top: 1rem } h1 { font-size: 1.1rem }
  th, td { padding-right: .5rem; white-space: normal } }
""" + "".join(f".{verdict} {{ color: {colour}; font-weight: 600 }}\n" for verdict, colour in VERDICT_COLOURS.items())


def _plot(title: str, image: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(image).decode()}"
    return f'<section><h2>{escape(title)}</h2><img alt="{escape(title)}" src="{source}"></section>'


def _table(table: Table) -> str:
    def cell(text: str) -> str:
        kind = _CLASSES.get(text) or ("long" if len(text) > _LONG_TEXT else "")
        return f'<td class="{kind}">{escape(text)}</td>'

    header = "".join(f"<th>{escape(text)}</th>" for text in table.header)
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>\n" for row in table.rows)
    body = f'<div class="table"><table><tr>{header}</tr>\n{rows}</table></div>'
    return f"<section><h2>{escape(table.title)}</h2>\n{body}</section>"


def page(document: Document) -> str:
    first, *further = document.sentences
    images = ((plot.title, as_svg(plot)) for plot in document.plots())
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f"<title>{escape(document.title)}</title><style>{_STYLE}</style>",
            f"<h1>{escape(first)}</h1><p>{escape(' '.join(further))}</p>",
            f"<p>{TO_DEPLOY} <code>{escape(document.deploy)}</code></p>" if document.deploy else "",
            f'<p class="small">{escape(document.headline)}</p><div class="tables">',
            *map(_table, document.findings),
            '</div><div class="plots">',
            *(_plot(title, image) for title, image in images if image),
            "</div>",
            *map(_table, document.details),
            "</html>\n",
        ]
    )
