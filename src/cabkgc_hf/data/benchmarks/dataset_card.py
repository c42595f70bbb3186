"""The dataset card of a published benchmark: configs, counts, source, license and citation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cabkgc_hf.data.benchmarks import notices
from cabkgc_hf.data.benchmarks.upstream import UPSTREAM_FILES


@dataclass(frozen=True)
class BenchmarkMetadata:
    """The description and attribution of a benchmark.

    Attributes:
        title: The display name.
        summary: A paragraph that describes the benchmark.
        license_id: The Hub's identifier of the license.
        license_text: A paragraph that states the license terms.
        citations: The papers to cite.
        notices: The license notices to reproduce verbatim.
    """

    title: str
    summary: str
    license_id: str
    license_text: str
    citations: tuple[str, ...]
    notices: tuple[str, ...] = ()


BENCHMARK_METADATA = {
    "fb15k-237": BenchmarkMetadata(
        "FB15k-237",
        "Freebase facts, from FB15k (Bordes et al., 2013) without its near-duplicate and inverse "
        "relations. Names come from KG-BERT, with spaces for underscores, and are not unique.",
        "other",
        "Microsoft released FB15k-237 under its own licence (MSR-LA), which comes with that "
        "release: read it before you use or share these facts. FB15k, from which they are drawn, "
        "states CC BY 2.5. The archive comes from the ConvE repository (MIT), and the names from "
        "the KG-BERT repository (Apache-2.0).",
        (
            "Kristina Toutanova and Danqi Chen. 2015. Observed versus latent features for "
            "knowledge base and text inference. Workshop on Continuous Vector Space Models and "
            "their Compositionality.",
        ),
        (notices.CONVE,),
    ),
    "wn18rr": BenchmarkMetadata(
        "WN18RR",
        "Relations between WordNet synsets, from WN18 (Bordes et al., 2013) without its inverse "
        "relations. Ids are offsets, with leading zeros. Synset names were recovered by Villmow; "
        "an offset that stands for several synsets has its most frequent name. Relation names and "
        "WordNet's definitions come from KG-BERT.",
        "other",
        "The WordNet 3.0 licence. The archive comes from the ConvE repository (MIT), and the "
        "definitions from the KG-BERT repository (Apache-2.0).",
        (
            "Tim Dettmers, Pasquale Minervini, Pontus Stenetorp and Sebastian Riedel. 2018. "
            "Convolutional 2D Knowledge Graph Embeddings. AAAI.",
        ),
        (notices.WORDNET, notices.CONVE),
    ),
    "codex-s": BenchmarkMetadata(
        "CoDEx-S",
        "The smallest of the CoDEx graphs, drawn from Wikidata. Relation names are the authors' "
        "own; entity names come from a copy in the SynKGR repository.",
        "mit",
        "MIT. The repository that holds the entity names states no licence for them.",
        (
            "Tara Safavi and Danai Koutra. 2020. CoDEx: A Comprehensive Knowledge Graph "
            "Completion Benchmark. EMNLP.",
        ),
        (notices.CODEX,),
    ),
    "conceptnet-100k": BenchmarkMetadata(
        "ConceptNet-100K",
        "Common-sense facts from ConceptNet, in the split of Malaviya et al., which has true facts "
        "only. Ids are the phrases themselves. Three training rows are repeats, as upstream.",
        "cc-by-sa-4.0",
        "ConceptNet 5 states CC BY-SA 4.0. This copy comes from the BiQUE repository, which states "
        "no licence.",
        (
            "Xiang Li, Aynaz Taheri, Lifu Tu and Kevin Gimpel. 2016. Commonsense Knowledge Base "
            "Completion. ACL.",
            "Chaitanya Malaviya, Chandra Bhagavatula, Antoine Bosselut and Yejin Choi. 2020. "
            "Commonsense Knowledge Base Completion with Structural and Semantic Context. AAAI.",
        ),
    ),
}

_CARD_TEMPLATE = """\
---
{metadata}
---

# {credit.title}

{credit.summary}

## Contents

{entities:,} entities and {relations:,} relations. The default config has the string columns `head`,
`relation` and `tail`, with the rows in upstream order.

| Config | Split | Rows |
|---|---|--:|
{counts}

```python
from datasets import load_dataset

triples = load_dataset("{repo}")
```

## Source

{sources}

## Licence

{credit.license_text}
{notices}
## Citation

{citations}
"""


def get_data_file_path(config: str, split: str) -> str:
    """Return the path of a split's Parquet file, relative to the dataset's root."""
    return f"{'data' if config == 'default' else config}/{split}.parquet"


def render_dataset_card(name: str, summary: Mapping[str, Any], repo: str | None) -> str:
    """Render the dataset card as Markdown with YAML metadata.

    Args:
        name: A key of `BENCHMARK_METADATA`.
        summary: The counts of `entities` and `relations`, and of `rows` by config and split.
        repo: The Hub repository for the usage example, or None for a placeholder path.
    """
    from huggingface_hub import DatasetCardData

    benchmark, rows = BENCHMARK_METADATA[name], summary["rows"]
    configs = [
        {
            "config_name": config,
            "data_files": [
                {"split": split, "path": get_data_file_path(config, split)} for split in splits
            ],
        }
        for config, splits in rows.items()
    ]
    metadata = DatasetCardData(
        pretty_name=benchmark.title,
        license=benchmark.license_id,
        language=["en"],
        task_categories=["graph-ml"],
        tags=["knowledge-graph", "link-prediction"],
        configs=configs,
    )
    return _CARD_TEMPLATE.format(
        metadata=metadata.to_yaml(),
        credit=benchmark,
        entities=summary["entities"],
        relations=summary["relations"],
        counts="\n".join(
            f"| `{config}` | {split} | {count:,} |"
            for config, splits in rows.items()
            for split, count in splits.items()
        ),
        repo=repo or "path/to/this/folder",
        sources="\n".join(
            f"- <{file.url}> (sha256 `{file.sha256}`)" for file in UPSTREAM_FILES[name].values()
        ),
        notices="".join(f"\n```text\n{notice}```\n" for notice in benchmark.notices),
        citations="\n".join(f"- {citation}" for citation in benchmark.citations),
    )
