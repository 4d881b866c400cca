"""Generated parts of Markdown pages, which lie between `<!-- name -->` and `<!-- /name -->`."""

from collections.abc import Mapping


def filled(page: str, parts: Mapping[str, str]) -> str:
    """The page with each part's text between its markers."""
    for name, text in parts.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = page.partition(opening)
        if closing not in rest:
            raise ValueError(f"expected the page to hold {opening} and then {closing}")
        after = rest.partition(closing)[2]
        page = f"{before}{opening}\n\n{text}\n\n{closing}{after}"
    return page
