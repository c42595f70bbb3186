"""`push`: upload a checkpoint and its model card to the Hugging Face Hub."""

import tempfile
from pathlib import Path
from typing import Any

from cabkgc_hf.runtime.hub import check_push, push_directory
from cabkgc_hf.tasks.evaluate import evaluate
from cabkgc_hf.tasks.model_card import write_card
from cabkgc_hf.tasks.model_input import resolve_model


def push(
    model: Any,
    repo: str,
    *,
    public: bool = False,
    overwrite: bool = False,
    branch: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Upload a model, its graph and a model card to the Hugging Face Hub.

    The card reports the metrics on the model's test split, or else on its validation split. Only
    the checkpoint's files are uploaded, even if its directory contains others.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        repo: The repository: `owner/name`, or a name under the user's account.
        public: Create a public repository, or allow a push to one. The checkpoint contains every
            triple of the graph, so the default is private.
        overwrite: Allow a push to a repository that already has files, or to an existing branch.
        branch: The branch to push to.
        **options: The options of `load`.

    Returns:
        What `cabkgc push --json` prints: `repo`, `url`, `private`, and the evaluation `report`,
        which is None if the graph has no held-out split.
    """
    repo = check_push(repo, "model", public, overwrite, branch=branch)
    checkpoint = resolve_model(model, options)
    split = checkpoint.graph.select_evaluation_split()
    report = evaluate(checkpoint, split=split) if split else None
    with tempfile.TemporaryDirectory() as directory_name:
        directory, record = Path(directory_name), checkpoint.training_record
        checkpoint.write_files(directory, record)
        write_card(directory, checkpoint, report, record, repo, branch)
        url = push_directory(directory, repo, "model", public, branch)
    return {"repo": repo, "url": url, "private": not public, "report": report}
