"""Vision-language tasks: visual question answering, captioning and image-text matching."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from astra_fx.integrations.data.columns import IMAGE, PROMPT, TARGET
from astra_fx.integrations.data.media import IMAGE_MODALITY
from astra_fx.integrations.data.sources import Record
from astra_fx.integrations.tasks.base import Batch, Example, Task
from astra_fx.integrations.tasks.features import FeatureExtraction
from astra_fx.integrations.tasks.text_to_text import MediaToText

_DEFAULT_PROMPT = "Describe this image."
_CAPTION_COLUMNS = ("caption", "text")


class ImageTextToText(MediaToText):
    """Text generation from an image and a prompt. The default prompt requests a caption."""

    name = "images with text"
    schemas = ((IMAGE, PROMPT), (IMAGE,))
    label_columns = (*TARGET, *_CAPTION_COLUMNS)
    modality = IMAGE_MODALITY
    max_eval_examples = 100

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        images = [example.inputs[0].load_image() for example in examples]
        image_token = getattr(self.processor, "boi_token", None) or getattr(self.processor, "image_token", "")
        if not (image_token or any(example.inputs[1:] for example in examples)):
            return self.processor(images=images, return_tensors="pt")
        prompts = [(*example.inputs, _DEFAULT_PROMPT)[1] for example in examples]
        if not getattr(self.processor, "chat_template", None):
            texts = [f"{image_token}{prompt}" for prompt in prompts]
            return self.processor(images=images, text=texts, return_tensors="pt")
        conversations = [
            [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
            for image, prompt in zip(images, prompts, strict=True)
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(conversations, **options)


class ImageTextMatching(FeatureExtraction):
    """A dual encoder, such as CLIP. An example's embedding concatenates those of its image and its caption."""

    name = "image and text embeddings"
    schemas = ((IMAGE, (*_CAPTION_COLUMNS, "label")),)
    modality = IMAGE_MODALITY
    batch_size = 4
    max_eval_examples = 500

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        return Task.parse_record(self, values, None, record)

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        images = [example.inputs[0].load_image() for example in examples]
        captions = [example.inputs[1] for example in examples]
        options = {"padding": "max_length", "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        return self.processor(images=images, text=captions, **options)

    def extract_embeddings(self, output: Any, inputs: Batch) -> Tensor:
        return torch.cat([output["image_embeds"], output["text_embeds"]], 1)
