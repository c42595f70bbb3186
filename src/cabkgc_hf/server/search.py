"""Fuzzy search for entities by name or id."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz import process
from rapidfuzz.distance import OSA
from rapidfuzz.utils import default_process

from cabkgc_hf.graph.vocabulary import StringArray, Vocabulary, normalize_texts

# The score of an indexed word that contains, starts with or equals the query word.
_SUBSTRING_SCORE, _PREFIX_SCORE, _EXACT_SCORE = 0.7, 0.85, 1.0
_TYPO_PENALTY_FACTOR = 0.75  # multiplies the score once per edit
_MIN_LENGTHS_FOR_TYPOS = 4, 8  # the word lengths that allow one typo and two typos
_ID_WEIGHT = 0.8
_MIN_MATCH_SCORE = 0.45
_MAX_QUERY_WORDS = 12  # each costs a pass over the vocabulary
# Added if the whole query, including punctuation, is a prefix of a name or id, or equals one.
_PREFIX_BONUS, _NORMALIZED_MATCH_BONUS, _EXACT_NAME_BONUS, _EXACT_ID_BONUS = 0.1, 2, 2, 4


class EntitySearch:
    """A search index that matches words in any order, ignores case and accents, and allows typos.

    Query words are compared with the distinct words of all names and ids, not with each name. A
    posting is one occurrence of a word in an entity's name or id.

    Args:
        entities: The entity vocabulary.
        entity_degrees: The number of triples of each entity, shape (num_entities,).
    """

    def __init__(self, entities: Vocabulary, entity_degrees: np.ndarray) -> None:
        self._entities = entities
        self._entity_degrees = entity_degrees
        self._spellings = entities.text_index
        word_lists = _tokenize_texts(entities.names.array) + _tokenize_texts(entities.ids.array)
        texts = pa.array(word_lists, pa.list_(pa.string()))
        encoded, lengths = texts.flatten().dictionary_encode(), texts.value_lengths().to_numpy()
        self._words, self._posting_words = encoded.dictionary, encoded.indices.to_numpy()
        self._character_masks = _compute_character_masks(self._words.to_pylist())
        is_id, self._posting_entities = np.divmod(
            np.repeat(np.arange(len(texts)), lengths), len(entities)
        )
        self._posting_weights = np.where(is_id, _ID_WEIGHT, 1.0)
        self._name_lengths = lengths[: len(entities)]

    def __call__(self, text: str) -> np.ndarray:
        """Return the indices of the matching entities, best first.

        Ties are broken by fewer words in the name, then by higher degree.
        """
        query_words = _tokenize_texts(StringArray([text]).array)[0][:_MAX_QUERY_WORDS]
        text = text.strip()
        if not query_words:
            return np.empty(0, np.int64)
        scores = np.mean([self._score_entities(word) for word in query_words], 0)
        scores[self._spellings.find_by_prefix(text)] += _PREFIX_BONUS
        normalized_matches = np.array(self._spellings.find_matches(text), np.int64)
        is_exact_name = pc.equal(
            self._entities.names.array.take(normalized_matches), text
        ).to_numpy(zero_copy_only=False)
        scores[normalized_matches] += _NORMALIZED_MATCH_BONUS + _EXACT_NAME_BONUS * is_exact_name
        if (exact_id_index := self._entities.get_index(text)) is not None:
            scores[exact_id_index] += _EXACT_ID_BONUS
        matches = np.flatnonzero(scores >= _MIN_MATCH_SCORE)
        return matches[
            np.lexsort(
                (-self._entity_degrees[matches], self._name_lengths[matches], -scores[matches])
            )
        ]

    def _score_entities(self, query_word: str) -> np.ndarray:
        """Return the best word score of each entity, shape (num_entities,)."""
        word_scores, scores = self._score_words(query_word), np.zeros(len(self._entities))
        matching_postings = np.flatnonzero((word_scores > 0)[self._posting_words])
        np.maximum.at(
            scores,
            self._posting_entities[matching_postings],
            word_scores[self._posting_words[matching_postings]]
            * self._posting_weights[matching_postings],
        )
        return scores

    def _score_words(self, query_word: str) -> np.ndarray:
        """Score `query_word` against each distinct word, shape (num_words,).

        A numeric word gets no typo tolerance, since a similar number identifies another entity.
        """
        max_typos = (
            0
            if query_word.isdecimal()
            else int(np.searchsorted(_MIN_LENGTHS_FOR_TYPOS, len(query_word), "right"))
        )
        # Prefilter: a word that lacks more than `max_typos` query characters cannot match.
        candidate_indices = np.flatnonzero(
            np.bitwise_count(_compute_character_masks([query_word]) & ~self._character_masks)
            <= max_typos
        )
        words, word_scores = self._words.take(candidate_indices), np.zeros(len(self._words))
        match_offsets = pc.find_substring(words, query_word).to_numpy()
        has_same_length = pc.utf8_length(words).to_numpy() == len(query_word)
        best_scores = np.where(
            match_offsets == 0,
            np.where(has_same_length, _EXACT_SCORE, _PREFIX_SCORE),
            _SUBSTRING_SCORE * (match_offsets > 0),
        )
        if max_typos:
            prefix_arrays = (
                pc.utf8_slice_codeunits(words, 0, len(query_word) + length_delta)
                for length_delta in (-1, 0, 1)
            )
            for base_score, strings in (
                (_EXACT_SCORE, words),
                *((_PREFIX_SCORE, prefixes) for prefixes in prefix_arrays),
            ):
                distinct = strings.dictionary_encode()
                edit_distances = process.cdist(
                    [query_word],
                    distinct.dictionary.to_pylist(),
                    scorer=OSA.distance,
                    score_cutoff=max_typos,
                )[0]
                fuzzy_scores = (
                    base_score
                    * _TYPO_PENALTY_FACTOR**edit_distances
                    * (edit_distances <= max_typos)
                )
                best_scores = np.maximum(best_scores, fuzzy_scores[distinct.indices.to_numpy()])
        word_scores[candidate_indices] = best_scores
        return word_scores


def _compute_character_masks(words: list[str]) -> np.ndarray:
    """Return a 64-bit mask of each word's characters. Rare characters share bits."""
    code_points = np.frombuffer("".join(words).encode("utf-32-le"), np.uint32)
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    return np.bitwise_or.reduceat(np.uint64(1) << (code_points % 64), lengths.cumsum() - lengths)


def match_substring(vocabulary: Vocabulary, indices: np.ndarray, text: str) -> np.ndarray:
    """Test which items contain `text` in their name or id, ignoring case and accents.

    Returns:
        A boolean mask with the shape of `indices`.
    """
    pattern = _strip_accents(normalize_texts(StringArray([text]).array))[0].as_py()
    matches = (
        pc.match_substring(_strip_accents(normalize_texts(texts.array.take(indices))), pattern)
        for texts in (vocabulary.names, vocabulary.ids)
    )
    return np.asarray(pc.or_(*matches))


def _strip_accents(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKD"), r"\p{Mn}", "")


def _tokenize_texts(texts: pa.Array) -> list[list[str]]:
    normalized_texts = _strip_accents(normalize_texts(texts)).to_pylist()
    # A name such as "+/-" consists only of punctuation, so its punctuation is kept.
    return [default_process(text).split() or text.split() for text in normalized_texts]
