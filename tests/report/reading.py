"""A report, as its reader sees it."""

from playwright.sync_api import expect


class Report:
    """The one that `tab` shows. Loading it must raise no error, open no dialog and request nothing but the page."""

    def __init__(self, tab):
        self.tab, self.surprises, self.requests = tab, [], []
        for event in ("pageerror", "dialog", "console"):
            tab.on(event, lambda surprise: self.surprises.append(surprise))
        tab.on("request", lambda request: self.requests.append(request.url))
        tab.reload()
        expect(tab.locator("#provenance"), str(self.surprises)).to_be_visible()
        self.require_calm()

    @classmethod
    def at(cls, tab, url):
        tab.goto(url)
        return cls(tab)

    def require_calm(self):
        assert not self.surprises and self.requests == [self.tab.url]

    def text(self, section):
        return self.tab.locator(f"#{section}").inner_text()

    def tiles(self):
        return dict(tile.split("\n") for tile in self.tab.locator(".tile").all_inner_texts())

    def rows(self, section):
        """The texts in each row that is drawn."""
        cells = "rows => rows.map(row => [...row.children].map(cell => cell.textContent).filter(Boolean))"
        return self.tab.locator(f"#{section} .row:not(.head)").evaluate_all(cells)

    def changes(self, kind):
        """How many tensors there are of that kind, and their rows."""
        (button := self.tab.locator("#changes .tools").get_by_text(kind)).click()
        return button.inner_text().removeprefix(f"{kind} "), self.rows("changes")

    def search(self, query):
        self.tab.get_by_label("Search tensors").fill(query)
        return self.tab.get_by_role("status").inner_text()
