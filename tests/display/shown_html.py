"""Reads what a display's HTML holds."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree


class Parsed(HTMLParser):
    """Also checks that every element is closed, in order. A chart is named by the label of its y axis."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.rows = []
        self.images = {}
        self.text = ""
        self._charts = []
        self._open = []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self.attributes |= attrs.keys()
        if tag == "img":
            svg = base64.b64decode(attrs["src"].removeprefix("data:image/svg+xml;base64,"))
            self.images[attrs["alt"].partition(" against ")[0]] = ElementTree.fromstring(svg)
            return
        self._open.append((tag, attrs.get("class")))
        if attrs.get("class") == "nbr-chart":
            self._charts.append([])
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        tags = [tag for tag, _ in self._open]
        classes = [name for _, name in self._open]
        if "style" not in tags:
            self.text += data
        if "tr" in tags and "nbr-aged" not in classes:
            self.rows[-1][-1] += data
        if "nbr-chart" in classes:
            self._charts[-1].append(data)

    def row(self, index):
        return dict(zip(self.rows[0], self.rows[index + 1]))

    def words(self, chart):
        return self._charts[list(self.images).index(chart)]

    def paths(self, chart):
        """The outlines of a chart's data, without its horizontal rules."""
        outlines = [element.get("d") for element in self.images[chart].iterfind(".//{*}path")]
        return [outline for outline in outlines if "H" not in outline]
