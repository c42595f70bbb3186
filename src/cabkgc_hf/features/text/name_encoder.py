"""Embed entity names with a frozen sentence encoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from safetensors import SafetensorError
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding
from transformers.utils import cached_file, extract_commit_hash

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.text.pretrained import load_cache_first, load_tokenizer_cache_first
from cabkgc_hf.features.text.sentence_config import SentenceConfig, read_sentence_config
from cabkgc_hf.runtime.devices import has_fast_bfloat16
from cabkgc_hf.runtime.hub import describe_hub_error
from cabkgc_hf.runtime.progress import Progress

DEFAULT_NAME_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LARGER_NAME_ENCODER = "sentence-transformers/all-mpnet-base-v2"
TEXTS_PER_CHUNK = 20_000
MAX_NAME_TOKENS, MAX_PROMPT_TOKENS = 48, 256
TOKENS_PER_BATCH = 1024  # the activations of this many tokens fit in the CPU cache
MIN_BFLOAT16_TOKENS = 5000  # below this, encoding time is negligible
RIDGE_PENALTY = 1e-4  # per training text of the ridge regression


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except CabKgcError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise CabKgcError(
            f"The name encoder {name!r} could not be loaded: {describe_hub_error(error)}\n"
            "Give a Hub model or a folder that holds one. A new model can "
            "do without names: --no-names (name_encoder=None in Python)."
        ) from error


def _resolve_commit(name: str) -> str | None:
    """Return the commit hash of `name` in the cache, else on the Hub. None for a directory."""
    config_file = load_cache_first(partial(cached_file, filename="config.json"), name)
    return extract_commit_hash(config_file, None)


class NameEncoder:
    """A frozen sentence encoder that maps entity names to unit vectors."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        static: bool = False,
        mean_pooled: bool = False,
    ) -> None:
        """Load the encoder, from the cache if possible.

        Args:
            name: A Hub model id or a local directory.
            revision: The commit to load. By default, the cached or else the latest one.
            static: Average the input token embeddings, which is hundreds of times faster.
            mean_pooled: Average the last layer regardless of the pooling that the model declares.
                This is how the names of a format 1 checkpoint were embedded.
        """
        self.static = static
        with _translate_load_errors(name):
            # The revision is recorded so that names added later are embedded in the same space.
            self.revision = revision or _resolve_commit(name)
            # The default encoder is known to be mean-pooled, which saves four downloads.
            uses_default_config = static or mean_pooled or name == DEFAULT_NAME_ENCODER
            self.sentence_config = (
                SentenceConfig()
                if uses_default_config
                else read_sentence_config(name, self.revision)
            )
            self.tokenizer = load_tokenizer_cache_first(name, revision=self.revision)
            options: dict = {"revision": self.revision, "trust_remote_code": False}
            config = load_cache_first(AutoConfig.from_pretrained, name, **options)
            has_decoder = config.is_encoder_decoder and not static
            loader = AutoModelForTextEncoding if has_decoder else AutoModel
            options |= {"config": config, "use_kernels": False}  # kernels are code from the Hub
            with torch.random.fork_rng(devices=[]):  # a missing pooler is initialized at random
                self.model = load_cache_first(loader.from_pretrained, name, **options).float()
        self.prompt_length = self._count_prompt_tokens()

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        """Return the (texts, dim) unit-length embeddings of `texts`."""
        vectors = self._average_token_embeddings(texts) if self.static else self._encode(texts)
        return functional.normalize(vectors, out=vectors)

    @torch.no_grad()
    def encode_with_budget(self, texts: list[str], exact_count: int) -> torch.Tensor:
        """Encode the first `exact_count` texts, and approximate the rest from token embeddings.

        The approximation is a ridge regression fitted to the exactly encoded texts, so all (texts,
        dim) embeddings lie in one space.
        """
        if self.static or exact_count >= len(texts):
            return self(texts)
        exact_vectors = self(texts[:exact_count])
        averages = self._average_token_embeddings(texts[:exact_count])
        weights, bias = _fit_ridge(functional.normalize(averages), exact_vectors)
        vectors = torch.empty(len(texts), exact_vectors.shape[1])
        vectors[:exact_count] = exact_vectors
        for start in range(exact_count, len(texts), TEXTS_PER_CHUNK):
            block = slice(start, start + TEXTS_PER_CHUNK)
            averages = functional.normalize(self._average_token_embeddings(texts[block]))
            vectors[block] = functional.normalize(averages @ weights + bias)
        return vectors

    def _count_prompt_tokens(self) -> int:
        """Count the prompt's tokens, with the leading special token but not the trailing one."""
        if not self.sentence_config.prompt:
            return 0
        token_ids = self._tokenize([""], MAX_PROMPT_TOKENS)[0]
        return len(token_ids) - (token_ids[-1] in self.tokenizer.all_special_ids)

    def _tokenize_names(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        max_length = MAX_NAME_TOKENS + self.prompt_length
        return self._tokenize(
            texts,
            min(max_length, self.sentence_config.max_tokens or max_length),
            add_special_tokens,
        )

    def _tokenize(
        self, texts: list[str], max_length: int, add_special_tokens: bool = True
    ) -> list[list[int]]:
        options = {"truncation": True, "max_length": max_length}
        options |= {"return_attention_mask": False, "return_token_type_ids": False}
        texts = [self.sentence_config.prompt + text.replace("_", " ") for text in texts]
        if self.sentence_config.lower_case:
            texts = [text.lower() for text in texts]
        return self.tokenizer(texts, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def _average_token_embeddings(self, texts: list[str]) -> torch.Tensor:
        embedding_table = self.model.get_input_embeddings().weight.cpu()
        vectors = torch.empty(len(texts), embedding_table.shape[1])
        for start in range(0, len(texts), TEXTS_PER_CHUNK):
            token_ids = self._tokenize_names(
                texts[start : start + TEXTS_PER_CHUNK], add_special_tokens=False
            )
            flat_ids = torch.tensor(
                [token_id for row in token_ids for token_id in row], dtype=torch.long
            )
            offsets = torch.tensor([0, *map(len, token_ids[:-1])]).cumsum(0)
            vectors[start : start + len(token_ids)] = functional.embedding_bag(
                flat_ids, embedding_table, offsets
            )
        return vectors

    def _encode(self, texts: list[str]) -> torch.Tensor:
        """Run the model on batches of texts with equal token counts, which need no padding."""
        token_ids = self._tokenize_names(texts) if texts else []
        lengths, model = np.array([len(row) for row in token_ids]), self.model
        if lengths.sum() >= MIN_BFLOAT16_TOKENS and has_fast_bfloat16():
            model = deepcopy(model).bfloat16()  # the cosine to the float32 embeddings is 0.9999
        if torch.cuda.is_available():
            model.cuda()
        one_token = torch.zeros(1, 1, self.model.config.hidden_size)
        vectors = torch.zeros(
            len(texts), self.sentence_config.compute_embeddings(one_token, 0).shape[1]
        )
        with Progress("Reading names", int(lengths.sum()), "tokens") as progress:
            for length in np.unique(lengths[lengths > 0]):
                same_length_rows = torch.from_numpy(np.flatnonzero(lengths == length))
                for rows in same_length_rows.split(int(TOKENS_PER_BATCH // length)):
                    batch = torch.tensor([token_ids[row] for row in rows.tolist()])
                    hidden_states = model(batch.to(model.device)).last_hidden_state.float()
                    vectors[rows] = self.sentence_config.compute_embeddings(
                        hidden_states, self.prompt_length
                    )
                    progress.update(batch.numel())
        return vectors


def _fit_ridge(inputs: torch.Tensor, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights and the bias of a ridge regression from `inputs` to `outputs`."""
    centered = inputs - inputs.mean(0)
    gram = centered.T @ centered + RIDGE_PENALTY * len(inputs) * torch.eye(inputs.shape[1])
    weights = torch.linalg.solve(gram, centered.T @ outputs)
    return weights, outputs.mean(0) - inputs.mean(0) @ weights
