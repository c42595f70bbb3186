"""Load pretrained encoders, tokenizers and configs, from the cache if possible.

Given a Hub name, Transformers sends requests even if every file is cached, and retries each of them
when the network is down. An encoder is a fixed input, so its cached revision is used as is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from transformers import AutoConfig, AutoModel, AutoTokenizer

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.hub import describe_hub_error

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def load_cache_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call `load`, a `from_pretrained`, without requests if the cache has the files of `name`."""
    with suppress(OSError, ValueError):
        return load(name, **options | {"local_files_only": True})
    return load(name, **options)


def fetch_file(name: str, filename: str, **hub_options: Any) -> Path | None:
    """Return the local path of `filename` of the model `name`, or None if it has no such file.

    If that cannot be determined, for example offline, the Hub client's error propagates.
    """
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    if cached := _look_up_cache(name, filename, hub_options):
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, filename, **hub_options))
    except EntryNotFoundError as error:
        # The client wraps the bare 404 of a mirror as it does a failed connection.
        http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(http_error, HfHubHTTPError) and http_error.response.status_code == 404:
            return None
        raise


def _look_up_cache(name: str, filename: str, hub_options: dict[str, Any]) -> object:
    """Return the cached path, a sentinel if the file is recorded as absent on the Hub, or None."""
    filename = PurePosixPath(hub_options.get("subfolder", ""), filename).as_posix()
    return try_to_load_from_cache(
        name, filename, hub_options.get("cache_dir"), hub_options.get("revision")
    )


def load_tokenizer_cache_first(name: str, **hub_options: Any) -> Any:
    """Call `AutoTokenizer.from_pretrained`, without requests if the tokenizer is cached."""
    if Path(name).is_dir() or all(
        _look_up_cache(name, filename, hub_options) for filename in TOKENIZER_FILES
    ):
        return load_cache_first(_load_nonempty_tokenizer, name, **hub_options)
    # Offline, this raises at the first file, where Transformers would retry about ten requests.
    for filename in TOKENIZER_FILES:
        fetch_file(name, filename, **hub_options)
    return _load_nonempty_tokenizer(name, **hub_options)


def _load_nonempty_tokenizer(name: str, **hub_options: Any) -> Any:
    """Load a tokenizer, and raise `OSError` if it has no vocabulary.

    Without vocabulary files, Transformers returns a tokenizer that maps every word to [UNK].
    """
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub_options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OSError("its tokenizer has no vocabulary file, such as tokenizer.json or vocab.txt.")
    return tokenizer


def load_encoder_config(name: str) -> Any:
    """Load the config of `name`, which must declare `max_position_embeddings`."""
    with _translate_load_errors(name):
        config = load_cache_first(AutoConfig.from_pretrained, name)
    if not hasattr(config, "max_position_embeddings"):
        raise _create_unsupported_encoder_error(name)
    return config


def load_tokenizer(name: str) -> Any:
    """Load the tokenizer of `name`, which must have [CLS], [SEP] and padding tokens."""
    with _translate_load_errors(name):
        tokenizer = load_tokenizer_cache_first(name)
    if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id):
        raise _create_unsupported_encoder_error(name)
    return tokenizer


def load_encoder(name: str, **options: Any) -> Any:
    """Load the pretrained model `name`, passing `options` to `AutoModel.from_pretrained`."""
    with _translate_load_errors(name):
        return load_cache_first(AutoModel.from_pretrained, name, **options)


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CabKgcError(
            f"The encoder {name!r} could not be loaded: {describe_hub_error(error)}\n"
            "Give a folder or a Hub model such as google-bert/bert-base-uncased."
        ) from error


def _create_unsupported_encoder_error(name: str) -> CabKgcError:
    return CabKgcError(
        f"The encoder {name!r} is not a text encoder with [CLS] and [SEP] tokens. "
        "Choose one like BERT, RoBERTa or DistilBERT."
    )


def get_max_sequence_length(config: Any) -> int:
    """Return the maximum input length in tokens. RoBERTa reserves two positions for padding."""
    return int(config.max_position_embeddings) - 2 * ("roberta" in config.model_type)
