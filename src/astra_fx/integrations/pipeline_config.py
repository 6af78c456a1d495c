"""The classes that a sentence-transformers directory specifies. Its ``architectures`` entry is often stale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import transformers

MODULES_FILE = "modules.json"
INLINE_COLBERT_ARCHITECTURE = "HF_ColBERT"
"""The original ColBERT format, which stores its projection among the transformer's weights."""
_PIPELINE_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
_MODEL_MAPPINGS = {
    "feature-extraction": "MODEL_MAPPING",
    "sequence-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "text-generation": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "any-to-any": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "fill-mask": "MODEL_FOR_MASKED_LM_MAPPING",
}
"""For each ``transformer_task``, transformers' table of model classes by config class."""

JsonReader = Callable[[str], Any]
"""Returns the parsed contents of one of the directory's files, or None if there is no such file."""


def get_architecture(config: Mapping[str, Any]) -> str:
    """Return the class name in a parsed ``config.json``, or an empty string."""
    return (config.get("architectures") or [""])[0]


def infer_pipeline_class_name(read_json: JsonReader) -> str:
    """Return the name of the sentence-transformers class that opens the directory."""
    architecture = get_architecture(read_json("config.json") or {})
    class_name = (read_json("config_sentence_transformers.json") or {}).get("model_type")
    has_pylate_modules = any(module["type"].startswith("pylate.") for module in read_json(MODULES_FILE) or ())
    if class_name == "ColBERT" or has_pylate_modules or architecture == INLINE_COLBERT_ARCHITECTURE:
        return "MultiVectorEncoder"
    if class_name is None:
        is_reranker = architecture.endswith("ForSequenceClassification") and not read_json(MODULES_FILE)
        return "CrossEncoder" if is_reranker else "SentenceTransformer"
    if class_name not in _PIPELINE_CLASSES:
        raise ValueError(f"model_type: expected one of {', '.join(_PIPELINE_CLASSES)}, got {class_name!r}")
    return class_name


def find_transformer_class(read_json: JsonReader, config: Any) -> Any:
    """Return the class of the pipeline's transformer, or None if only ``config.architectures`` specifies it."""
    modules = read_json(MODULES_FILE)
    if not modules:
        return None
    default_task = "fill-mask" if modules[0]["type"].endswith("MLMTransformer") else "feature-extraction"
    task = (read_json("sentence_bert_config.json") or {}).get("transformer_task", default_task)
    if task not in _MODEL_MAPPINGS:
        return None
    if task == "feature-extraction":  # Of an encoder-decoder architecture, only the encoder is used.
        if get_architecture(vars(config)).endswith(("EncoderModel", "Encoder")):
            return None
        encoder_name = type(config).__name__.removesuffix("Config") + "EncoderModel"
        if config.is_encoder_decoder and hasattr(transformers, encoder_name):
            return getattr(transformers, encoder_name)
    model_class = getattr(transformers, _MODEL_MAPPINGS[task]).get(type(config), None)
    return model_class if isinstance(model_class, type) else None


def check_top_level_transformer(read_json: JsonReader, name: object) -> None:
    """Raise ValueError if the pipeline ``name`` does not start with one transformer in its top-level directory."""
    if (modules := read_json(MODULES_FILE)) and not read_json("config.json"):
        raise ValueError(
            f"{name}: expected a transformer at the top level of the pipeline, got a "
            f"{modules[0]['type'].rpartition('.')[2]} module. If a subdirectory has a transformer, prune that one"
        )
