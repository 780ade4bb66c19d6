"""Reading figures back from a page, and from what a command prints."""

import re


def rows(page, selector):
    """The texts of the cells that have any, in the rows that are not hidden."""
    return page.eval_on_selector_all(
        f"{selector} tbody tr:not([hidden])",
        "all => all.map(row => [...row.cells].map(cell => cell.textContent.trim()).filter(Boolean))",
    )


def printed_rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def seconds(text):
    number, unit = text.split()
    return float(number) * {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}[unit]
