"""Speech recognition, audio classification and audio feature extraction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from astra_fx.integrations.data.columns import AUDIO, Schema
from astra_fx.integrations.data.labels import LabelError
from astra_fx.integrations.data.media import AUDIO_MODALITY, MAX_AUDIO_SECONDS
from astra_fx.integrations.metrics import Metric, compute_word_error_rate
from astra_fx.integrations.tasks.base import Example, Task
from astra_fx.integrations.tasks.features import FeatureExtraction
from astra_fx.integrations.tasks.text_classification import Classification
from astra_fx.integrations.tasks.text_to_text import MediaToText


class _AudioTask(Task):
    schemas: ClassVar[Sequence[Schema]] = ((AUDIO,),)
    modality = AUDIO_MODALITY
    batch_size = 1  # Many audio models accept no attention mask, so padding would change their outputs.
    max_eval_examples = 200

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        extractor = getattr(self.processor, "feature_extractor", self.processor)
        waveforms = [example.inputs[0].load_audio(extractor.sampling_rate) for example in examples]
        min_length = min(map(len, waveforms))
        waveforms = [waveform[:min_length] for waveform in waveforms]
        return extractor(waveforms, sampling_rate=extractor.sampling_rate, return_tensors="pt")


class SpeechRecognition(_AudioTask, MediaToText):
    """For an encoder-decoder model, such as Whisper, or a CTC model, such as wav2vec 2.0."""

    name = "speech recognition"
    label_columns = ("text", "transcription", "transcript", "sentence")

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[str]:
        if self.config.is_encoder_decoder:
            return super().predict_batch(model, examples)
        return self.tokenizer.batch_decode(model(**self.create_batch(model, examples))["logits"].argmax(-1))

    def parse_target(self, example: Example) -> str:
        if example.inputs[0].is_audio_truncated():
            raise LabelError(f"has a transcript of audio over the limit of {MAX_AUDIO_SECONDS} s: split the clip")
        return super().parse_target(example)

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [compute_word_error_rate("word error rate", predictions, targets)]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        return [compute_word_error_rate("word error rate to the dense model", predictions, dense_predictions)]


class AudioClassification(_AudioTask, Classification):
    """In a data directory, a clip's label is the name of its subdirectory."""

    name = "audio classification"


class AudioFeatureExtraction(_AudioTask, FeatureExtraction):
    """For an audio encoder with no classifier, such as a speaker embedding model."""

    name = "audio features"
