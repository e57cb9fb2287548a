"""Text to token ids, kept as one `tokenizer.json` that reads alike in every environment."""

from __future__ import annotations

import re
import string
from collections import Counter
from typing import Any, Iterable, Sequence

import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers, processors

from freezeframe.batch import Text

_MAX_WORDS = 30_000
_SURROGATES = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(self, definition: str, pad_id: int, max_tokens: int, always_pad: bool = False) -> None:
        """`always_pad` is for models that attend to padding, and so need all of it."""
        self.definition = definition
        self.pad_id = pad_id
        self.max_tokens = max_tokens
        self.always_pad = always_pad
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.enable_truncation(max_tokens)
        # A caption that happens to contain "[SEP]" means those characters.
        self._backend.encode_special_tokens = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, self.pad_id, self.max_tokens, self.always_pad)

    @property
    def vocabulary(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def is_cased(self) -> bool:
        return _is_cased(self._backend)

    def encode(self, text: str) -> list[int]:
        # One at a time: the batch call starts a thread pool, which forked loader workers would inherit.
        return self._backend.encode(_SURROGATES.sub("\ufffd", text)).ids

    def encode_batch(self, texts: Sequence[str]) -> Text:
        return self.pad([self.encode(text) for text in texts])

    def truncates(self, text: str) -> bool:
        return bool(self._backend.encode(_SURROGATES.sub("\ufffd", text)).overflowing)

    def pad(self, captions: Sequence[Sequence[int]], fixed_length: bool = False) -> Text:
        """int32 tensors (B, L) from what `encode` gave. L is the longest caption's length, or else `max_tokens`."""
        lengths = [len(ids) for ids in captions]
        length = self.max_tokens if fixed_length or self.always_pad else max(lengths)
        padded = [list(ids) + [self.pad_id] * (length - len(ids)) for ids in captions]
        attention_mask = torch.arange(length) < torch.tensor(lengths)[:, None]
        return Text(torch.tensor(padded, dtype=torch.int32), attention_mask.int())


def _is_cased(backend: tokenizers.Tokenizer) -> bool:
    return backend.normalizer is None or "A" in backend.normalizer.normalize_str("A")


def lower_cased(definition: str) -> str:
    """The definition of a tokenizer that lower-cases text first, unless this one already does."""
    backend = tokenizers.Tokenizer.from_str(definition)
    if not _is_cased(backend):
        return definition
    steps = [normalizers.Lowercase()]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    return backend.to_str()


def word_tokenizer(captions: Iterable[str]) -> str:
    """The definition of a tokenizer of the commonest words in `captions`, with padding at id 0."""
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    counts = Counter(word for text in captions for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    words = ["[PAD]", "[UNK]", "[CLS]", *sorted(counts, key=lambda word: (-counts[word], word))[:_MAX_WORDS]]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    return backend.to_str()


def siglip_tokenizer(sentencepiece_model: bytes) -> str:
    """The definition of SigLIP's tokenizer.

    The `tokenizer.json` on the hub keeps `/`, `<` and `>`, which the model never saw in training.
    """
    from sentencepiece import sentencepiece_model_pb2

    source = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model)  # type: ignore[attr-defined]
    pieces = [(piece.piece, piece.score) for piece in source.pieces]
    spec = source.trainer_spec
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, spec.unk_id, spec.byte_fallback))
    backend.normalizer = normalizers.Sequence(
        [
            normalizers.Lowercase(),
            normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), ""),
            normalizers.Precompiled(source.normalizer_spec.precompiled_charsmap),
            normalizers.Replace(tokenizers.Regex(r"\s+"), " "),
            normalizers.Strip(),
        ]
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    end = [name for name, _ in pieces].index("</s>")
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", end)])
    return backend.to_str()
