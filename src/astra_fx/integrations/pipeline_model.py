"""A sentence-transformers text pipeline as a module that maps tensors to named outputs, for export."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

_PIPELINE_OUTPUTS = ("sentence_embedding", "scores")


class PipelineModel(nn.Module):
    """Returns the transformer's output under its own name, and then what ``encode`` or ``predict`` returns."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.stages = nn.ModuleList(pipeline.children())
        self.activation = getattr(pipeline, "activation_fn", None) or nn.Identity()
        self.truncate_dim = getattr(pipeline, "truncate_dim", None)
        self.prompt: str = pipeline.prompts.get(pipeline.default_prompt_name) or ""
        """The text that the caller has to put before each input."""
        # A causal reranker reads only the last position.
        self.constant_features = {"logits_to_keep": 1} if pipeline[0].module_output_name == "causal_logits" else {}
        if self.prompt and not all(getattr(stage, "include_prompt", True) for stage in self.stages):
            self.constant_features["prompt_length"] = pipeline.preprocess([""], prompt=self.prompt)["prompt_length"]
        output_path = pipeline[0].modality_config["text"]["method_output_name"]
        self.transformer_output_name = output_path if isinstance(output_path, str) else "hidden_state"

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        transformer, *head_stages = self.stages
        features = transformer({**inputs, **self.constant_features})
        outputs = {self.transformer_output_name: features[transformer.module_output_name]}
        for stage in head_stages:
            features = (
                _run_splade_pooling(stage, features) if type(stage).__name__ == "SpladePooling" else stage(features)
            )
        name = next((key for key in _PIPELINE_OUTPUTS if key in features), "token_embeddings")
        return outputs | {name: self.activation(features[name])[..., : self.truncate_dim]}


def _run_splade_pooling(stage: Any, features: dict[str, Any]) -> dict[str, Any]:
    """The stage loops over the length, which would fix it in the graph. So it gets each token as one sequence."""
    tokens = {key: features[key].flatten(0, 1)[:, None] for key in ("token_embeddings", "attention_mask")}
    scores = stage(tokens)["sentence_embedding"].view(features["token_embeddings"].shape)
    return features | {"sentence_embedding": scores.amax(1) if stage.pooling_strategy == "max" else scores.sum(1)}
