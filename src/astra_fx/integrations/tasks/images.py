"""Image classification and image feature extraction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from astra_fx.integrations.data.columns import IMAGE, Schema
from astra_fx.integrations.data.media import IMAGE_MODALITY
from astra_fx.integrations.tasks.base import Example, Task
from astra_fx.integrations.tasks.features import FeatureExtraction
from astra_fx.integrations.tasks.text_classification import Classification


class _ImageTask(Task):
    schemas: ClassVar[Sequence[Schema]] = ((IMAGE,),)
    modality = IMAGE_MODALITY
    batch_size = 4
    max_eval_examples = 500

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        images = [example.inputs[0].load_image() for example in examples]
        return getattr(self.processor, "image_processor", self.processor)(images=images, return_tensors="pt")


class ImageClassification(_ImageTask, Classification):
    """In a data directory, an image's label is the name of its subdirectory."""

    name = "image classification"


class ImageFeatureExtraction(_ImageTask, FeatureExtraction):
    """For a vision backbone with no head, such as DINOv2."""

    name = "image features"
