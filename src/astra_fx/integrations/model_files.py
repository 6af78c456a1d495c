"""The files of a model directory that the loaders read. A directory may also contain data, logs or secrets."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection
from pathlib import PurePath

_CONFIG_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tiktoken.model", "tekken.json", "audio_tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json"),
)
"""Glob patterns of the files that transformers and sentence-transformers load, apart from weights and vocabularies."""
_LICENSE_FILES = tuple(stem + suffix for stem in ("LICEN[CS]E", "NOTICE") for suffix in ("", ".txt", ".md"))
"""Most model licenses require these files to accompany derived weights."""
CHAT_TEMPLATE_DIRECTORY = "additional_chat_templates"


def is_auxiliary_file(path: PurePath, module_paths: Collection[str], vocabulary_files: Collection[str] = ()) -> bool:
    """Return whether the relative ``path`` belongs to the model, and is not the transformer's weights.

    ``module_paths`` are the subdirectories of the sentence-transformers modules.
    """
    patterns = (*_CONFIG_FILES, *_LICENSE_FILES, *vocabulary_files)
    if path.parts[:-1] == (CHAT_TEMPLATE_DIRECTORY,):
        patterns = ("*.jinja",)
    elif len(path.parts) > 1:
        patterns = (*patterns, "model.safetensors") if path.parts[0] in module_paths else ()
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
