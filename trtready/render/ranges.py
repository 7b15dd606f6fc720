"""Say what the ranges of the dimensions rest on, and what their sizes must be."""

from collections.abc import Iterator

from trtready.report import Report


def range_notes(report: Report) -> Iterator[str]:
    """Yield a line for each group of dimensions of which the same is to be said."""
    groups: dict[str, list[str]] = {}
    for name, basis in report.dim_bases.items():
        parts = [f"the max is a guess ({basis.role})"] if basis.guess else []
        if basis.evidence:
            parts.append(f"{'Evidence:' if parts else 'from'} {'; '.join(basis.evidence)}")
        if basis.multiple_of > 1:
            parts.append(f"{'Use' if parts else 'use'} a multiple of {basis.multiple_of}")
        if parts:
            groups.setdefault(". ".join(parts), []).append(name)
    yield from (f"{', '.join(names)}: {text}." for text, names in groups.items())
