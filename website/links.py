"""Follow every link of the built site. Unlike Sphinx's own check, this sees raw HTML and the notebooks' outputs."""

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    """The anchors of an HTML file, the addresses that it links to, and those that a browser loads with it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors = {""}
        self.links: set[str] = set()
        self.loads: set[str] = set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if value and (name == "id" or (tag, name) == ("a", "name")):
                self.anchors.add(value)
            elif value and name in ("href", "src"):
                (self.links if tag == "a" else self.loads).add(value)


def broken_links(site: Path) -> list[str]:
    """One message for each missing file or anchor, and for each thing that a page would load from the network."""
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    messages = []
    for path, page in pages.items():
        for address in sorted(page.links | page.loads):
            url = urlsplit(address)
            if url.scheme or url.netloc:
                if address in page.loads and url.scheme != "data":
                    messages.append(f"{path.relative_to(site)}: {address} would be loaded from the network")
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if not target.is_relative_to(site) or not target.is_file():
                messages.append(f"{path.relative_to(site)}: {address} leads to no file of the site")
            elif target in pages and unquote(url.fragment) not in pages[target].anchors:
                messages.append(f"{path.relative_to(site)}: {address} leads to no anchor of that page")
    return messages
