"""Inferring a model's task from its sentence-transformers config, or else from its class."""

from __future__ import annotations

import dataclasses
import importlib.util
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from astra_fx.integrations.data.columns import IMAGE, PROMPT, TARGET, TEXT
from astra_fx.integrations.data.media import IMAGE_MODALITY
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.pipeline_config import MODULES_FILE
from astra_fx.integrations.tasks.base import Task, TaskOptions
from astra_fx.integrations.tasks.causal_lm import CausalLM
from astra_fx.integrations.tasks.cross_encoder import CrossEncoderClassification, CrossEncoderReranking
from astra_fx.integrations.tasks.features import FeatureExtraction
from astra_fx.integrations.tasks.image_text import ImageTextMatching, ImageTextToText
from astra_fx.integrations.tasks.images import ImageClassification, ImageFeatureExtraction
from astra_fx.integrations.tasks.masked_lm import MaskedLM
from astra_fx.integrations.tasks.pipeline import PipelineTask, load_head_pipeline
from astra_fx.integrations.tasks.question_answering import QuestionAnswering
from astra_fx.integrations.tasks.reranking import Reranking
from astra_fx.integrations.tasks.sentence_embedding import SentenceEmbedding
from astra_fx.integrations.tasks.speech import AudioClassification, AudioFeatureExtraction, SpeechRecognition
from astra_fx.integrations.tasks.text_classification import Classification
from astra_fx.integrations.tasks.text_to_text import TextToText
from astra_fx.integrations.tasks.token_classification import TokenClassification

_CLASSIFIER_SUFFIXES = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_TASKS_BY_CLASS_SUFFIX: dict[str, type[Task]] = {
    "ForTokenClassification": TokenClassification,
    "ForQuestionAnswering": QuestionAnswering,
    "ForMaskedLM": MaskedLM,
}


def create_task(model: Any, model_directory: Path, options: TaskOptions, source: DataSource | None) -> Task:
    """Return the task of ``model``. A vision-language decoder is a `CausalLM` if ``source`` has no images."""
    if _is_text_pipeline(model, model_directory):
        pipeline = load_head_pipeline(model, model_directory)
        return _infer_pipeline_task_class(pipeline)(model, model_directory, options, pipeline)
    task_class = _infer_task_class(model)
    if task_class is ImageTextToText and _is_text_decoder(model) and not _has_images(source, options):
        task_class = CausalLM
    if task_class.modality and source is None:
        raise ValueError(
            f"{type(model).__name__} requires --data, such as a directory of {task_class.modality.description}"
        )
    return task_class(model, model_directory, options)


def _is_text_pipeline(model: Any, model_directory: Path) -> bool:
    """A classifier has its head in the transformer, so it can be evaluated without sentence-transformers."""
    if not (model_directory / MODULES_FILE).is_file() or model.main_input_name != "input_ids":
        return False
    if type(model).__name__.endswith(_CLASSIFIER_SUFFIXES):
        return importlib.util.find_spec("sentence_transformers") is not None
    return not hasattr(model, "get_text_features")


def _infer_pipeline_task_class(pipeline: Any) -> type[PipelineTask]:
    if type(pipeline).__name__ != "CrossEncoder":
        return SentenceEmbedding
    return CrossEncoderReranking if pipeline.num_labels == 1 else CrossEncoderClassification


def _infer_task_class(model: Any) -> type[Task]:
    class_name, input_name = type(model).__name__, model.main_input_name
    is_classifier = class_name.endswith(_CLASSIFIER_SUFFIXES)
    if input_name in ("input_features", "input_values"):
        if model.can_generate() or class_name.endswith("ForCTC"):
            return SpeechRecognition
        return AudioClassification if is_classifier else AudioFeatureExtraction
    has_image_input = "pixel_values" in inspect.signature(model.forward).parameters
    if has_image_input and model.can_generate():
        return ImageTextToText
    if has_image_input and hasattr(model, "get_text_features"):
        return ImageTextMatching
    if input_name == "pixel_values":
        return ImageClassification if is_classifier else ImageFeatureExtraction
    if input_name != "input_ids":
        raise ValueError(
            f"MODEL: expected text, image or audio inputs, got {class_name} with main_input_name={input_name!r}. "
            "Use astra_fx from Python"
        )
    if is_classifier:
        return Reranking if model.config.num_labels == 1 else Classification
    if model.can_generate():
        return TextToText if model.config.is_encoder_decoder else CausalLM
    for suffix, task_class in _TASKS_BY_CLASS_SUFFIX.items():
        if class_name.endswith(suffix):
            return task_class
    return FeatureExtraction


def _is_text_decoder(model: Any) -> bool:
    return model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def _has_images(source: DataSource | None, options: TaskOptions) -> bool:
    if source is None:
        return False
    known_columns = (*IMAGE, *TEXT, *PROMPT, *TARGET, *options.input_columns)
    fields = next(dataclasses.replace(source, notes=[]).read_records(known_columns, IMAGE_MODALITY)).fields
    if not options.input_columns:
        return any(name in fields for name in IMAGE[:4])
    value = fields.get(options.input_columns[0])
    return isinstance(value, Mapping) or (
        isinstance(value, str) and Path(value).suffix.lower() in IMAGE_MODALITY.get_suffixes()
    )
