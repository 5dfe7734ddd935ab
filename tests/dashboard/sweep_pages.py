"""Made-up results for a profile's cells, and ways to read the pages of sweeps."""

import csv
import io
import json

import plotly.graph_objects as go
from dash import dcc, html
from dashboard_history import source, walk

from longwatch.benchmarks.suites import INFERENCE
from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.view import View
from longwatch.results.records import Kind, Metric

LEVEL_AT = 3000  # tokens, unless a test says otherwise


def metrics_of(suite, params, version="1"):
    return {
        one.name: Metric(
            f"{suite.name}.{one.name}",
            *(params, one.unit, Kind(one.kind), one.higher_is_better, version, suite.name, one.name),
        )
        for one in suite.metrics
    }


def readings(suite, params, factor=1, failure=None, level_at=LEVEL_AT, version="1", accuracy=1):
    """Dense prefill is quadratic, and sparse prefill linear. fp8 halves the cache."""
    length, is_dense = params.get("context_length", 1000), params.get("attn_type", "dense") == "dense"
    size = length * params.get("batch_size", 1)
    by_unit = {
        "seconds": factor * size * (length if is_dense else level_at) / 1e6,
        "bytes": size * 2**14 / (1 if params.get("kv_cache_dtype", "auto") == "auto" else 2),
        "fraction": accuracy,
    }
    return {one: failure or by_unit.get(one.unit, 1) for one in metrics_of(suite, params, version).values()}


def inference(lengths, factor=1, failure=None, version="1", **settings):
    usual = {"model": "org/m", "batch_size": 1, "attn_type": "dense", "kv_cache_dtype": "auto", "chunk_size": 512}
    cells = (usual | {"context_length": length} | settings for length in lengths)
    return {
        one: value
        for cell in cells
        for one, value in readings(INFERENCE, cell, factor, failure, version=version).items()
    }


class Shown:
    """One page as it is drawn for a URL."""

    def __init__(self, stored, url):
        self.view, self.stored = View.parse(url), stored
        self.snapshot = source(stored.path).snapshot(self.view.get("project") or stored.project)
        self.parts = list(walk(PAGES[self.view.page].draw(self.snapshot, self.view)))
        self.text = " ".join(" ".join(part for part in self.parts if isinstance(part, str)).split())
        figures = [part.figure for part in self.parts if isinstance(part, dcc.Graph)]
        json.dumps(figures, allow_nan=False)
        self._figures = figures

    def figure(self, index=0):
        return go.Figure(self._figures[index])

    @property
    def num_figures(self):
        return len(self._figures)

    def legend(self, index=0):
        """By label, without the fitted exponent."""
        traces = [one for one in self.figure(index).data if one.name and one.showlegend is not False]
        found = {one.name.partition("  n<sup>")[0].replace("<br>", " "): one for one in traces}
        assert len(found) == len(traces), "a label is repeated"
        return found

    def colours(self, index=0):
        return {label: trace.marker.color for label, trace in self.legend(index).items() if trace.marker.color}

    @property
    def rows(self):
        table = PAGES[self.view.page].table(self.snapshot, self.view)
        return list(csv.DictReader(io.StringIO(table.to_csv())))

    def select(self, label):
        return next(part for part in self.parts if getattr(part, "label", None) == label)

    def options(self, label):
        return {option["label"]: option["value"] for option in self.select(label).data}

    def follow(self, words):
        link = next(part for part in self.parts if isinstance(part, html.A) and words in str(part.children))
        return Shown(self.stored, link.href)
