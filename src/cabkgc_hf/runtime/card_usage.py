"""Render the model card section on installing the package and loading the model."""

import json
import re
import shlex
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import urlsplit

# For `library_name: transformers`, the Hub shows a snippet that fails without `import cabkgc_hf`.
# An `auto_map` would not fix that: Transformers then suggests installing this name from PyPI.
LIBRARY_NAME = "cabkgc-hf"

_USAGE = """\
## Use

{installation}

```python
import cabkgc_hf  # registers the model and the pipeline task with Transformers
from transformers import pipeline

predict = pipeline("tail-prediction", model={location})
{query_code}
print(predict(query, top_k=5))
```
"""
_FIRST_IDS_QUERY_CODE = """\
graph = predict.processor.graph
query = {"head": graph.entities.ids[0], "relation": graph.relations.ids[0]}"""


def render_usage(location: str, revision: str | None, query: dict[str, str] | None = None) -> str:
    """Return Markdown whose snippet loads `location` and runs `query`.

    `location` is a repository or a directory. Without a `query`, the snippet uses the first entity
    and relation of the model's graph.
    """
    return _USAGE.format(
        installation=_render_installation(),
        location=repr(location) + (f", revision={revision!r}" if revision else ""),
        query_code=f"query = {query!r}" if query else _FIRST_IDS_QUERY_CODE,
    )


def add_usage_section(directory: str | Path, location: str, revision: str | None) -> None:
    """Add the usage section to the card that Transformers wrote in `directory`, if absent."""
    from huggingface_hub import RepoCard

    path = Path(directory, "README.md")
    card = RepoCard.load(path)
    card.data["library_name"] = LIBRARY_NAME
    if "import cabkgc_hf" not in card.text:
        introduction, *sections = re.split("(?m)^(?=## )", card.text, maxsplit=1)
        card.text = "\n".join([introduction, render_usage(location, revision), *sections])
    card.save(path)


def _render_installation() -> str:
    installed = list(distributions(name=LIBRARY_NAME))
    version = f" {installed[0].version} or later" if installed else ""
    notice = f"This model needs the Python package `{LIBRARY_NAME}`{version}, which is not on PyPI."
    if url := next(filter(None, map(_get_git_url, installed)), None):
        return f"{notice}\n\n```sh\npip install {shlex.quote(url)}\n```"
    return (
        f"{notice} Ask the model's author for the package's source, and run this in its root "
        "directory:\n\n```sh\npip install .\n```"
    )


def _get_git_url(distribution: Distribution) -> str | None:
    """Return the Git URL and commit that pip installed (PEP 610), without credentials."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url, vcs_info = urlsplit(origin.get("url", "")), origin.get("vcs_info", {})
    if vcs_info.get("vcs") != "git" or url.scheme not in ("https", "http", "ssh", "git"):
        return None
    user = "git@" if url.scheme == "ssh" and url.username == "git" else ""
    host = url.netloc.rpartition("@")[2]
    fragment = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"git+{url.scheme}://{user}{host}{url.path}@{vcs_info['commit_id']}{fragment}"
