"""URL construction, pagination and template rendering."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Query
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from cabkgc_hf.errors import format_count
from cabkgc_hf.graph.triples import get_query_side, to_relation_index
from cabkgc_hf.server.pages.explanation_svg import draw_explanations
from cabkgc_hf.server.pages.markup import format_probability, render_explanation_text
from cabkgc_hf.server.state import ApplicationState

PageNumber = Annotated[int, Query(ge=1, le=10**8)]
# The 1-based numbers of a page's expanded rows. The client script stores them in the URL.
ExpandedRows = Annotated[list[int], Query(alias="open", default_factory=lambda: [1])]


@dataclass(frozen=True)
class Pagination:
    """One page of a list of `total` items. `page_number` is 1-based."""

    page_number: int
    page_size: int
    total: int

    @classmethod
    def from_page_number(cls, page_number: int, page_size: int, total: int) -> "Pagination":
        """Create a pagination with `page_number` clamped to the last page."""
        return cls(min(page_number, max(-(-total // page_size), 1)), page_size, total)

    @property
    def start(self) -> int:
        """The index of the page's first item."""
        return (self.page_number - 1) * self.page_size

    @property
    def stop(self) -> int:
        """The index after the page's last item."""
        return min(self.page_number * self.page_size, self.total)

    @property
    def page_count(self) -> int:
        """The number of pages, which is 0 for an empty list."""
        return -(-self.total // self.page_size)

    def slice_items(self, items: Sequence[Any] | Any) -> Any:
        """Return the items on this page."""
        return items[self.start : self.stop]


class PageRenderer:
    """Renders the Jinja templates and builds URLs that carry the access token."""

    def __init__(self, app_state: ApplicationState, token: str) -> None:
        self.app_state, self._token, graph = app_state, token, app_state.base_checkpoint.graph
        self._templates = Environment(
            loader=PackageLoader("cabkgc_hf.server"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {
            "percent": format_probability,
            "counted": format_count,
            "number": "{:,}".format,
        }
        # Verdicts change no ids or names, so every page can use the base graph's vocabularies.
        self._templates.globals |= {
            "link": self.build_url,
            "about": self.build_entity_parameters,
            "token": token,
            "label": app_state.base_checkpoint.display_name,
            "entities": graph.entities,
            "relations": graph.relations,
            "relation_name": graph.get_relation_name,
            "side_of": get_query_side,
            "fact_counts": app_state.entity_degrees,
            "review": app_state.review,
            "sentence": partial(render_explanation_text, graph),
            "draw_reasons": partial(draw_explanations, graph),
        }

    def build_url(self, path: str, *state: dict[str, Any], **overrides: Any) -> str:
        """Build a URL from `state`, `overrides` and the token. Falsy values are omitted."""
        parameters = {
            name: value for mapping in (*state, overrides) for name, value in mapping.items()
        }
        parameters = {
            name: 1 if value is True else value for name, value in parameters.items() if value
        }
        return f"{path}?{urlencode(parameters | {'token': self._token})}"

    def build_entity_parameters(
        self, entity: int, directed_relation: int | None = None
    ) -> dict[str, str]:
        """Return the query parameters for an entity index and an optional directed relation."""
        graph = self.app_state.base_checkpoint.graph
        state = {"entity": graph.entities.ids[entity]}
        if directed_relation is None:
            return state
        return state | {
            "relation": graph.relations.ids[to_relation_index(directed_relation)],
            "side": get_query_side(directed_relation),
        }

    def render_page(self, template_name: str, status: int = 200, **context: Any) -> HTMLResponse:
        """Render the template `template_name`, given without its suffix, with `context`."""
        return HTMLResponse(
            self._templates.get_template(f"{template_name}.html").render(context), status
        )

    def redirect(self, path: str, *state: dict[str, Any], **overrides: Any) -> RedirectResponse:
        """Return a 303 redirect to `build_url(path, *state, **overrides)`."""
        return RedirectResponse(self.build_url(path, *state, **overrides), 303)
