"""Text to token ids, kept as one `tokenizer.json` that reads alike in every environment."""

from __future__ import annotations

import html
import re
import string
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from typing import Any, Iterable, Literal, Sequence

import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers, processors

from freezeframe.batch import Processed, Text
from freezeframe.core.fingerprints import fingerprint_text

Cleaning = Literal["lower", "whitespace"]  # As open_clip names them.
TOKENIZER_FILE = "tokenizer.json"
_MAX_WORDS = 30_000
_SURROGATES = re.compile("[\ud800-\udfff]")
USUAL_TOKENS = 64  # A sentence fits in so many.
_MAX_UNFITTED_TOKENS = 128  # Padding to a limit up to this costs little, so no shorter length is looked for.


class TextProcessor(ABC):
    """From captions to a text backbone's inputs. It runs in the loader's workers."""

    def __init__(
        self, max_tokens: int, always_pad: bool = False, prompt: str = "", cleaning: Cleaning | None = None
    ) -> None:
        """`always_pad` is for models that attend to padding, and so need all of it. `prompt` goes before each text."""
        self.max_tokens = max_tokens
        self.always_pad = always_pad
        self.prompt = prompt
        self.cleaning = cleaning

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What `model.json` records."""

    @property
    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """What stored features of text depend on, beside the weights."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """A caption's token ids. The model cannot tell captions with the same ones apart."""

    @abstractmethod
    def encode_batch(
        self, texts: Sequence[str], length: int | None = None, micro_batch: int | None = None
    ) -> Text | Processed:
        """Padded to `length`, or by default to the longest. The network will take `micro_batch` of them at a time."""

    def files(self) -> dict[str, str]:
        """The text of each that it needs in a model folder, by name."""
        return {}

    def with_max_tokens(self, max_tokens: int) -> TextProcessor:
        """One whose length is not ours to set stays as it is."""
        return self

    def count_truncated(self, texts: Sequence[str]) -> int | None:
        """None if that is not known."""
        return None

    def prepare(self, text: str) -> str:
        """The text after the steps that a `tokenizer.json` cannot hold."""
        text = self.prompt + _SURROGATES.sub("\ufffd", text)
        return _cleaned(text, self.cleaning) if self.cleaning else text

    def static_length(self, longest: int = 0) -> int:
        """What a compiled program pads to, for captions of up to `longest` tokens. Doubling keeps programs few."""
        if self.always_pad or self.max_tokens <= _MAX_UNFITTED_TOKENS:
            return self.max_tokens
        length = USUAL_TOKENS
        while length < longest:
            length *= 2
        return min(length, self.max_tokens)

    def static_length_for(self, texts: Iterable[str]) -> int:
        """The `static_length` that holds each of the texts."""
        length = self.static_length()
        added = len(self.encode("")) + 1  # The special tokens, the prompt, and a mark before the first word.
        for text in texts:
            if length == self.max_tokens:
                break
            if not text.isascii() or len(text) + added > length:  # An ASCII character is at most one token.
                length = max(length, self.static_length(len(self.encode(text))))
        return length


class TokenizerFile:
    """A definition, parsed once for the one `Tokenizer` that takes it. SigLIP 2's has 34 MB, and takes a second."""

    def __init__(self, text: str, lower_case: bool = False) -> None:
        self.text = text
        self.backend = tokenizers.Tokenizer.from_str(text)
        self.adds_lower_casing = lower_case and _is_cased(self.backend)
        if self.adds_lower_casing:
            before = [] if self.backend.normalizer is None else [self.backend.normalizer]
            self.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *before])


class Tokenizer(TextProcessor):
    def __init__(
        self,
        definition: str | TokenizerFile,
        pad_id: int,
        max_tokens: int,
        always_pad: bool = False,
        prompt: str = "",
        cleaning: Cleaning | None = None,
    ) -> None:
        super().__init__(max_tokens, always_pad, prompt, cleaning)
        file = TokenizerFile(definition) if isinstance(definition, str) else definition
        self._text, self._adds_lower_casing = file.text, file.adds_lower_casing
        self.pad_id = pad_id
        self._backend = file.backend
        self._backend.no_padding()
        self._backend.enable_truncation(max_tokens)
        # A caption that happens to contain "[SEP]" means those characters.
        self._backend.encode_special_tokens = True

    @cached_property
    def definition(self) -> str:
        """As a `tokenizer.json` holds it."""
        return lower_cased(self._text) if self._adds_lower_casing else self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, *self.settings.values())

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments after the definition, in order."""
        return {key: getattr(self, key) for key in ("pad_id", "max_tokens", "always_pad", "prompt", "cleaning")}

    @property
    def signature(self) -> dict[str, Any]:
        # It is known by what it does, because each version of the library writes the same definition differently.
        probe = self.encode("A dog's Crème brûlée, 2024!")
        behaviour = [f"{self.vocabulary} {self.pad_id} {probe}", self.prompt, self.cleaning or ""]
        return {"tokenizer": fingerprint_text(behaviour), "max_tokens": self.max_tokens}

    def files(self) -> dict[str, str]:
        return {TOKENIZER_FILE: self.definition}

    def with_max_tokens(self, max_tokens: int) -> Tokenizer:
        return self.with_settings(max_tokens=max_tokens)

    def with_settings(self, **changes: Any) -> Tokenizer:
        settings = {**self.settings, **changes}
        return self if settings == self.settings else Tokenizer(self.definition, **settings)

    @cached_property
    def vocabulary(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def is_cased(self) -> bool:
        return _is_cased(self._backend)

    def encode(self, text: str) -> list[int]:
        # One at a time: the batch call starts a thread pool, which forked loader workers would inherit.
        return self._backend.encode(self.prepare(text)).ids

    def encode_batch(self, texts: Sequence[str], length: int | None = None, micro_batch: int | None = None) -> Text:
        return self.pad([self.encode(text) for text in texts], length)

    def count_truncated(self, texts: Sequence[str]) -> int:
        return sum(bool(self._backend.encode(self.prepare(text)).overflowing) for text in texts)

    def pad(self, captions: Sequence[Sequence[int]], length: int | None = None) -> Text:
        """int32 tensors (B, L) from what `encode` gave. L is `length`, or by default the longest caption's."""
        lengths = [len(ids) for ids in captions]
        length = self.max_tokens if self.always_pad else length or max(lengths)
        padded = [list(ids) + [self.pad_id] * (length - len(ids)) for ids in captions]
        attention_mask = torch.arange(length) < torch.tensor(lengths)[:, None]
        return Text(torch.tensor(padded, dtype=torch.int32), attention_mask.int())


def _cleaned(text: str, cleaning: Cleaning) -> str:
    """As open_clip and OpenAI's CLIP clean text. Their models have seen no curly quote, entity or mojibake."""
    import ftfy

    unescaped = html.unescape(html.unescape(ftfy.fix_text(text)))
    text = " ".join(unescaped.split())
    return text.lower() if cleaning == "lower" else text


def _is_cased(backend: tokenizers.Tokenizer) -> bool:
    return backend.normalizer is None or "A" in backend.normalizer.normalize_str("A")


def lower_cased(definition: str) -> str:
    """The definition of a tokenizer that lower-cases text first, unless this one already does."""
    file = TokenizerFile(definition, lower_case=True)
    return file.backend.to_str() if file.adds_lower_casing else definition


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
