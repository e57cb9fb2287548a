"""Tiny random models in transformers' own classes and file layout."""

import json

import tokenizers
import torch
import transformers

from freezeframe.models.tokenizer import word_tokenizer
from tests.tiny import CAPTIONS

STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
WORDS = 40
_VISION = {**STACK, "image_size": 16, "patch_size": 8}
_TEXT = {**STACK, "vocab_size": WORDS, "max_position_embeddings": 12}
_IDS = {"bos_token_id": 0, "eos_token_id": WORDS - 1, "pad_token_id": 0}
_SPEECH = {**STACK, "conv_dim": (16,) * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_CONFIGS = {
    "distilbert": {"vocab_size": WORDS, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "bert": _TEXT,
    "roberta": {**_TEXT, "max_position_embeddings": 14},
    "vit": _VISION,
    "wav2vec2": _SPEECH,
    "hubert": {**_SPEECH, "do_stable_layer_norm": True, "feat_extract_norm": "layer"},
    "clip": {"text_config": {**_TEXT, **_IDS}, "vision_config": _VISION, "projection_dim": 24},
    "siglip": {"text_config": {**_TEXT, **_IDS}, "vision_config": _VISION},
}


def save(kind, folder, **changes):
    """Writes a model of that kind, and returns it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**_CONFIGS[kind], **changes})
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(word_tokenizer(CAPTIONS))
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return model


def features(output):
    """transformers 5 wraps what 4 returned bare."""
    return getattr(output, "pooler_output", output)


def use_words_of(table, folder):
    """Gives a saved model a tokenizer that knows that table's words."""
    captions = [line.partition(",")[2] for line in table.read_text().splitlines()[1:]]
    (folder / "tokenizer.json").write_text(word_tokenizer(captions))


def end_texts_with_last_token(folder):
    """Makes a saved model's tokenizer add the end-of-text token that CLIP looks for."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([f"<{number}>" for number in range(backend.get_vocab_size(), WORDS)])
    end = f"<{WORDS - 1}>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, WORDS - 1)])
    backend.save(str(folder / "tokenizer.json"))


def use_cased_tokenizer(folder, **config):
    """Gives a saved model a tokenizer whose own definition keeps capitals, as SigLIP 2's does."""
    words = ["<pad>", "<unk>", "a", "A", "dog", "Dog", "clip", "Clip", *(f"n{number}" for number in range(24))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
