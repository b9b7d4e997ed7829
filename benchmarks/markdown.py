"""Rows of text as a Markdown table."""


def markdown_table(headings, rows):
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
