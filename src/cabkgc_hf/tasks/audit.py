"""`audit`: list the triples that are most likely to be wrong."""

import os
from collections.abc import Iterable
from typing import Any

from cabkgc_hf.data.list_format import AUDIT_FORMAT
from cabkgc_hf.errors import check_counts
from cabkgc_hf.inference.results import Audit
from cabkgc_hf.tasks.error_detection.ranking import ErrorRanking
from cabkgc_hf.tasks.list_output import ListOutput
from cabkgc_hf.tasks.model_input import resolve_processor


def audit(
    model: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    relations: str | Iterable[str] | None = None,
    top: int = 1000,
    per_entity: int | None = None,
    explain: bool = True,
    overwrite: bool = False,
    distributed: bool = False,
    **options: Any,
) -> Audit:
    """Rank the triples of a graph by error probability, highest first.

    It needs no labels and no training.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        output: The file to write: .csv, .tsv, .parquet, .xlsx or .nt. If None, the rows are
            returned.
        relations: The relations to audit. The default is the target relation, or else all.
        top: The maximum number of rows.
        per_entity: The maximum number of rows that one entity appears in.
        explain: Include the counter-evidence for each triple, under `reasons`.
        overwrite: Replace an earlier list in `output`, if it has no verdicts.
        distributed: Divide the work among the processes of a `torchrun` launch. Every process must
            make this call, and each receives the result.
        **options: The options of `load`.

    Returns:
        What `cabkgc audit --json` prints: `audited`, `expected_errors` and `breaking_schema`, with
        `output` and `written`. Without `output`, the rows are under `facts` instead.
    """
    check_counts(top=top, per_entity=per_entity)
    list_output = ListOutput(AUDIT_FORMAT, output, overwrite, top, distributed)
    list_output.check_not_input_file({"facts": model})
    processor = resolve_processor(model, options)
    findings = ErrorRanking(processor, processor.graph.select_relations(relations), distributed)
    result = Audit(
        audited=len(findings.triples),
        expected_errors=float(findings.error_probabilities.sum()),
        breaking_schema=int(findings.violates_ontology.sum()),
    )
    return result | list_output.emit_rows(
        findings.iter_results(findings.select_top_errors(top, per_entity), explain)
    )
