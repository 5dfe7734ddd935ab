"""Components that `assets/` defines in the browser, where Dash's own are too slow or lose what is typed."""

from typing import Any

from dash import html


class Native(html.Div):
    """The React component `window.longwatch[name]`. Text in `children` reaches it as the property `text`."""

    def __init__(self, name: str, children: str = "", **properties: Any) -> None:
        super().__init__(children)
        self.name, self.properties = name, properties

    def to_plotly_json(self) -> dict[str, Any]:
        return {"namespace": "longwatch", "type": self.name, "props": {"text": self.children, **self.properties}}
