"""Push to the Hugging Face Hub. Uploads contain users' triples, so they are private by default."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cabkgc_hf.errors import CabKgcError, get_first_line
from cabkgc_hf.runtime.card_usage import add_usage_section

MAX_REASON_LENGTH = 500  # characters; a proxy may respond with a whole document


def check_push(
    repo: str,
    repo_type: str,
    public: bool,
    overwrite: bool,
    token: str | bool | None = None,
    branch: str | None = None,
) -> str:
    """Reject, before any work is done, a push that would fail, expose data or overwrite files.

    Args:
        repo: The repository id. Without an owner, the logged-in user is assumed.
        repo_type: "model" or "dataset".
        public: The requested visibility, which an existing repository must have.
        overwrite: Whether the repository may already have files, or `branch` may already exist.
        token: The Hub token. By default, the stored one.
        branch: The target branch, if not the default one.

    Returns:
        The full repository id, `owner/name`.
    """
    from huggingface_hub import HfApi, get_token

    if not (isinstance(token, str) or get_token()):
        raise CabKgcError(
            f"Pushing to {repo} needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN."
        )
    api = HfApi(token=token)
    with translate_hub_errors(f"Cannot push to {repo}"):
        user = api.whoami(cache=True)["name"]  # also validates the token
        repo = repo if "/" in repo else f"{user}/{repo}"
        if not api.repo_exists(repo, repo_type=repo_type):
            return repo
        info: Any = api.repo_info(repo, repo_type=repo_type)
        if branch:
            has_content = api.revision_exists(repo, branch, repo_type=repo_type)
        else:
            has_content = any(file.rfilename != ".gitattributes" for file in info.siblings or ())
    # `create_repo` does not change the visibility of an existing repository.
    if info.private and public:
        raise CabKgcError(
            f"{repo} exists and is private. To publish it, change that in its settings on the Hub."
        )
    if not info.private and not public:
        raise CabKgcError(
            f"{repo} exists and is public, so anyone could read your facts. Choose another name, "
            "or ask for a public push: --public, private=False or hub_private_repo=False."
        )
    if has_content and not overwrite:
        raise CabKgcError(f"{repo} already holds files. Choose another name, or add --overwrite.")
    return repo


def push_directory(
    directory: Path, repo: str, repo_type: str, public: bool, branch: str | None = None
) -> str:
    """Upload `directory` in one commit, and return the repository's URL.

    An existing repository keeps its visibility.
    """
    from huggingface_hub import HfApi

    api = HfApi()
    with translate_hub_errors(f"Nothing was pushed to {repo}"):
        url = api.create_repo(repo, repo_type=repo_type, private=not public, exist_ok=True)
        if branch:
            api.create_branch(repo, repo_type=repo_type, branch=branch, exist_ok=True)
        api.upload_folder(repo_id=repo, repo_type=repo_type, folder_path=directory, revision=branch)
    return str(url)


class PrivateHubMixin:
    """Make the pushes of a config, a model or a processor private unless `private=False`.

    This covers both `push_to_hub` and `save_pretrained(push_to_hub=True)`.
    """

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **options: Any) -> Any:
        """Validate the push with `check_push`, then upload to `repo_id`."""
        public = private is False
        repo = check_push(repo_id, "model", public, overwrite=True, token=options.get("token"))
        return super().push_to_hub(repo, private=not public, **options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: Any, *args: Any, **options: Any) -> Any:
        """Save to `save_directory`, then call `push_to_hub` if that option is set."""
        # The base methods would create a public repository and upload only their own files.
        push, repo = options.pop("push_to_hub", False), options.pop("repo_id", None)
        push_option_names = (
            ("private", "token", "commit_message", "create_pr", "revision") if push else ()
        )
        push_options = {name: options.pop(name) for name in push_option_names if name in options}
        saved = self._save_locally(save_directory, *args, **options)
        if push:
            self.push_to_hub(repo or Path(save_directory).name, **push_options)
        return saved

    def _save_locally(self, *args: Any, **options: Any) -> Any:
        return super().save_pretrained(*args, **options)  # type: ignore[misc]

    def _upload_modified_files(
        self, working_dir: Any, repo_id: str, *args: Any, **options: Any
    ) -> Any:
        """Add the usage section to the card in `working_dir`, then upload.

        The base `push_to_hub` calls this method after writing its card.
        """
        add_usage_section(working_dir, repo_id, options.get("revision"))
        return super()._upload_modified_files(working_dir, repo_id, *args, **options)  # type: ignore[misc]


@contextmanager
def translate_hub_errors(message_prefix: str) -> Iterator[None]:
    """Convert the Hub client's errors to a `CabKgcError` that starts with `message_prefix`."""
    from huggingface_hub import errors

    try:
        yield
    except CabKgcError:
        raise
    # The client reports a refused upload of a large file as a ValueError or a RuntimeError.
    except (errors.HTTPError, OSError, ValueError, RuntimeError) as error:
        reason = describe_hub_error(error, default=_format_reason(str(error)))
        raise CabKgcError(f"{message_prefix}: {reason}") from error


def describe_hub_error(error: BaseException, default: str | None = None) -> str:
    """Describe why a Hub request failed, with the server's message and a suggested fix.

    The client and Transformers wrap an HTTP error in others that report a connection failure, so
    this searches the `__cause__` chain of `error`. If no request failed, it returns `default` or
    the first line of `error`.
    """
    from huggingface_hub import errors

    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            return _describe_response(cause)
    offline_errors = errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, errors.HTTPError
    if any(isinstance(cause, offline_errors) for cause in causes):
        return "there is no connection. Check the name and the network."
    return default or get_first_line(error)


def _describe_response(error: Any) -> str:
    from huggingface_hub import errors

    status, reason = error.response.status_code, _format_reason(error.server_message or "")
    if isinstance(error, errors.RevisionNotFoundError):
        advice = "It has no such revision. Check the name."
    elif isinstance(error, errors.RepositoryNotFoundError):
        advice = (
            "There is no such repository, or it is private or gated. "
            "Check the name, or run `hf auth login`."
        )
    elif status == 401 or (status == 403 and not reason):
        advice = "Check your token (`hf auth login`)."
    else:
        advice = "Try again later." if status == 429 or status >= 500 else ""
    quotation = f' ("{reason}")' if reason else ""
    return f"the Hub answered {status}{quotation}. {advice}".rstrip()


def _format_reason(text: str) -> str:
    """Shorten `text` to one line, without control characters that a terminal would interpret."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.shorten(printable, MAX_REASON_LENGTH)
