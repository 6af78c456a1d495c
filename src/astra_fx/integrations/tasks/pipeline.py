"""Running a sentence-transformers pipeline's own preprocessing and head modules around any form of its transformer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from astra_fx._utils.model_calls import ProgressCallback, move_to_device
from astra_fx.integrations.loading import load_pipeline
from astra_fx.integrations.tasks.base import Batch, Example, Task, TaskOptions, prepare_model_inputs

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
"""By role, as in ``encode_query`` and ``encode_document``."""


class _TransformerProxy:
    """Replaces the pipeline's transformer. It calls ``model``, which may be compiled or an onnxruntime session."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.model: Any = None

    def forward(self, **inputs: Any) -> dict[str, Any]:
        is_module = isinstance(self.model, nn.Module)
        options = {key: inputs[key] for key in ("logits_to_keep", "output_hidden_states") if key in inputs}
        output = self.model(**prepare_model_inputs(inputs, self.model), **(options if is_module else {}))
        return {
            key: tree_map_only(Tensor, Tensor.float, value) for key, value in output.items() if key != "past_key_values"
        }


def load_head_pipeline(model: Any, model_directory: Path) -> Any:
    """Return the pipeline in ``model_directory``, in float32 and without its own copy of ``model``."""
    pipeline, _ = load_pipeline(model_directory, model_kwargs={"dtype": model.dtype})
    transformer = pipeline[0]
    if not isinstance(model, type(transformer.model)):
        raise ValueError(
            f"MODEL: sentence-transformers loads a {type(transformer.model).__name__}, but config.json names "
            f"{type(model).__name__}: save the pipeline again"
        )
    proxy = _TransformerProxy(transformer.model.config)
    del transformer.model
    transformer.model = proxy
    for module in pipeline.children():
        # In eval mode, SpladePooling overwrites a tensor that backpropagation needs.
        module.float().requires_grad_(False).train(type(module).__name__ == "SpladePooling")
    return pipeline


class PipelineTask(Task):
    """A task whose inputs and outputs are those of the pipeline's ``encode`` or ``predict``."""

    def __init__(self, model: Any, model_directory: Path, options: TaskOptions, pipeline: Any) -> None:
        super().__init__(model, model_directory, options)
        self.pipeline, self.tokenizer = pipeline, pipeline.tokenizer
        self.max_length = pipeline[0].max_seq_length = min(self.max_length, pipeline[0].max_seq_length)

    def preprocess_inputs(self, inputs: Sequence[Any], role: str | None = None) -> dict[str, Any]:
        """Return the pipeline's features for texts or text pairs. ``role`` is "query", "document" or None."""
        prompts = self.pipeline.prompts
        names = [name for name in _PROMPT_NAMES.get(role or "", ()) if name in prompts]
        prompt = prompts.get(names[0] if names else self.pipeline.default_prompt_name)
        return dict(self.pipeline.preprocess(list(inputs), prompt=prompt, **({"task": role} if role else {})))

    def run_pipeline(self, model: Any, features: Mapping[str, Any], role: str | None = None) -> dict[str, Any]:
        """Return the features after the last module, with ``model`` as the transformer."""
        proxy = self.pipeline[0].model
        for module in self.pipeline.children():
            module.to(model.device)
        proxy.model = model
        try:
            return self.pipeline(move_to_device(dict(features), model.device), **({"task": role} if role else {}))
        finally:
            proxy.model = None  # The task outlives the model, whose memory must be freed.

    def create_batch(self, model: Any, examples: Sequence[Example]) -> Batch:
        parameter_names = inspect.signature(model.forward).parameters
        features = self.preprocess_examples(examples)
        return prepare_model_inputs({key: value for key, value in features.items() if key in parameter_names}, model)

    def create_batches(
        self, model: Any, examples: Sequence[Example], progress: ProgressCallback | None = None
    ) -> list[Batch]:
        batches = super().create_batches(model, examples, progress)
        features = self.preprocess_examples(examples[:1]) if examples else {}
        # A causal reranker reads only the last position, and the other logits would take gigabytes.
        options = {key: value for key, value in features.items() if key == "logits_to_keep"}
        return [batch | options for batch in batches]
