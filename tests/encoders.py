"""Tiny, randomly initialized substitutes for pretrained encoders, built locally."""

import string

import torch
from graphs import make_people_triples
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModel, BertTokenizer, DistilBertTokenizer, RobertaTokenizer


def save_tiny_encoders(directory):
    """Save one encoder and tokenizer per model family, and return their paths by family."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    words = {
        word
        for triple in make_people_triples()
        for name in triple
        for word in name.replace("_", " ").split()
    }
    word_pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *characters,
        *(f"##{character}" for character in characters),
    ]
    word_pieces = list(dict.fromkeys([*word_pieces, *sorted(words), "inverse", "of"]))
    byte_pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    vocabulary, byte_vocabulary = (
        {token: index for index, token in enumerate(tokens)}
        for tokens in (word_pieces, byte_pieces)
    )
    size_options = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    families = {
        "bert": (BertTokenizer(vocab=vocabulary), {"intermediate_size": 64}),
        "distilbert": (DistilBertTokenizer(vocab=vocabulary), {"hidden_dim": 64}),
        "roberta": (
            RobertaTokenizer(vocab=byte_vocabulary, merges=[]),
            {"intermediate_size": 64, "type_vocab_size": 1},
        ),
    }
    for family, (tokenizer, options) in families.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **size_options, **options)
        AutoModel.from_config(config).save_pretrained(directory / family)
        tokenizer.save_pretrained(directory / family)
    return {family: str(directory / family) for family in families}
