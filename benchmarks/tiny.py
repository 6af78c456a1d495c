"""A tiny random model of any transformers architecture, from its config, and some timm and diffusers models."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

ModelAndInputs = tuple[nn.Module, dict[str, Any]]
MAX_PARAMETER_COUNT = 8_000_000
MAX_SIZES = {
    r"(encoder_|decoder_)?(hidden_size|d_model|n_embd|emb_dim|dim|embed_dim|embedding_size|lru_width)": 32,
    r"out_hidden_size|hidden_size_per_layer_input": 32,
    r"word_embed_proj_dim|pooler_hidden_size|projection_dim|codebook_(dim|size)": 32,
    r"num_groups|num_filters": 4,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|hidden_dim|dff|dim_ff)": 64,
    r"(num_hidden_|num_|n_|encoder_|decoder_|num_decoder_|num_encoder_)layers?|depth": 2,
    r"num_kv_shared_layers": 0,
    r".*(attention_heads|n_heads?|num_heads|key_value_heads)": 2,
    r"head_dim|d_kv|d_head|attention_head_size": 16,
    r"rotary_dim|qk_rope_head_dim|qk_nope_head_dim": 8,
    r"v_head_dim|kv_lora_rank|q_lora_rank": 16,
    r"num_local_experts|num_experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r".*vocab_size.*": 512,
    r"(?!decoder_start).*token_(id|index)|decoder_start_token_id": 2,
    r"max_position_embeddings|n_positions": 512,
    r"image_size": 64,
}
"""The maximum value of each config key, by regular expression."""
REQUIRED_KEYS = (
    r"head_dim|.*vocab_size|num_experts_per_tok|n_routed_experts|num_experts|n_group|topk_group|moe_intermediate_size"
)
"""Keys that some configs leave as None although their models require a value."""
PRESERVED_KEY_PATTERNS = (
    "",
    r".*layers?|depth",
    r".*head.*|.*hidden_size|embed_dim",
    r".*vocab_size|.*token_(id|index)",
)
"""For each build attempt, the keys that keep their original values."""


def list_architectures() -> list[str]:
    """Return the transformers model types, followed by the models of the other installed libraries."""
    external_names = [name for name in EXTERNAL_BUILDERS if importlib.util.find_spec(name.partition("/")[0])]
    return [*(name for name in modeling_auto.MODEL_MAPPING_NAMES if "timm" not in name), *external_names]


def _shrink_config(config: Any, preserved_keys: str) -> dict[str, Any]:
    """Return reduced arguments for ``config``. Per-layer lists are omitted, so that the config recomputes them."""
    changes: dict[str, Any] = {}
    for key, value in vars(config).items():
        max_size = next((size for names, size in MAX_SIZES.items() if re.fullmatch(names, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[key] = (
                {"model_type": value.model_type, **_shrink_config(value, preserved_keys)}
                if value.model_type
                else _shrink_config(value, preserved_keys)
            )
        elif value is None and re.fullmatch(REQUIRED_KEYS, key):
            changes[key] = max_size
        elif max_size is not None and type(value) is int and not re.fullmatch(preserved_keys, key):
            changes[key] = min(value, max_size)
        elif key in ("depths", "hidden_sizes") and isinstance(value, list | tuple):
            changes[key] = [min(size, 1 if key == "depths" else 32 << index) for index, size in enumerate(value)]
    if "qk_rope_head_dim" in changes:  # Latent attention derives the other head sizes from it.
        changes = {key: value for key, value in changes.items() if key not in ("head_dim", "qk_head_dim")}
    return changes


def _create_inputs(model: Any) -> dict[str, Tensor]:
    parameters, config = inspect.signature(model.forward).parameters, model.config
    inputs: dict[str, Tensor] = {}
    if model.main_input_name == "input_ids":
        mask = torch.ones(2, 12, dtype=torch.long)
        mask[1, 9:] = 0
        inputs = {"input_ids": torch.randint(3, 30, (2, 12)), "attention_mask": mask}
    if model.main_input_name == "pixel_values" or (
        "pixel_values" in parameters and hasattr(model, "get_text_features")
    ):
        vision = getattr(config, "vision_config", config)
        image_size = getattr(vision, "image_size", None) or 64
        inputs["pixel_values"] = torch.randn(
            2, getattr(vision, "num_channels", 3), *([image_size] * 2 if isinstance(image_size, int) else image_size)
        )
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn((2, 1, 3200) if "codec" in config.model_type else (2, 3200))
    elif model.main_input_name == "input_features":
        bins = getattr(config, "num_mel_bins", 80)  # Whisper-style models have a fixed-length last dimension.
        frames = getattr(config, "max_source_positions", None)
        inputs["input_features"] = torch.randn((2, bins, 2 * frames) if frames else (2, 64, bins))
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = torch.randint(3, 30, (2, 6))
    return inputs


def build_model(name: str) -> ModelAndInputs:
    """Return a tiny model of architecture ``name`` and its inputs. Raises if no attempt produces a model that runs."""
    torch.manual_seed(0)
    if name in EXTERNAL_BUILDERS:
        return EXTERNAL_BUILDERS[name]()
    errors = []
    for preserved_keys in PRESERVED_KEY_PATTERNS:
        try:
            return _build_from_config(transformers.CONFIG_MAPPING[name], preserved_keys)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _build_from_config(config_class: Any, preserved_keys: str) -> ModelAndInputs:
    config = config_class(**_shrink_config(config_class(), preserved_keys))
    with torch.device("meta"):
        if (size := transformers.AutoModel.from_config(config).num_parameters()) > MAX_PARAMETER_COUNT:
            raise ValueError(f"expected at most {MAX_PARAMETER_COUNT:,} parameters, got {size:,}")
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    model.config.use_cache = False
    for norm in model.modules():  # With the initial running statistics, a deep model's outputs would vanish.
        if isinstance(norm, nn.BatchNorm2d):
            norm.train().momentum = 1.0
    with torch.no_grad():
        model(**copy.deepcopy(inputs := _create_inputs(model)))
    return model.eval(), inputs


def _make_timm_builder(name: str, **options: Any) -> Callable[[], ModelAndInputs]:
    def build_timm_model() -> ModelAndInputs:
        import timm

        return timm.create_model(name, **options).eval(), {"x": torch.randn(2, 3, 64, 64)}

    return build_timm_model


def _build_unet() -> ModelAndInputs:
    import diffusers

    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    model = diffusers.UNet2DConditionModel(
        block_out_channels=[32, 32], layers_per_block=1, cross_attention_dim=32, **blocks
    )
    return model.eval(), {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": 5,
        "encoder_hidden_states": torch.randn(2, 6, 32),
    }


def _build_dit() -> ModelAndInputs:
    import diffusers

    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8)
    indices = torch.tensor([1, 5])
    return model.eval(), {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": indices, "class_labels": indices}


def _build_autoencoder() -> ModelAndInputs:
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=[32]).eval(), {"sample": torch.randn(2, 3, 8, 8)}


EXTERNAL_BUILDERS: dict[str, Callable[[], ModelAndInputs]] = {
    **{
        f"timm/{name}": _make_timm_builder(name)
        for name in ("test_resnet", "test_efficientnet", "test_convnext", "test_nfnet")
    },
    "timm/test_vit": _make_timm_builder("test_vit", img_size=64),
    "diffusers/unet": _build_unet,
    "diffusers/dit": _build_dit,
    "diffusers/autoencoder": _build_autoencoder,
}
