"""Tiny test models of many architectures, and their data."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

import astra_fx


class BareLinear(nn.Module):
    """A model without layer classes: one weight is [out, in] and the other [in, out]."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(32, 32) / 6)
        self.second = nn.Parameter(torch.randn(32, 32) / 6)
        self.last = nn.Parameter(torch.randn(3, 32) / 6)

    def forward(self, x):
        return F.linear((F.linear(x, self.first).tanh() @ self.second).tanh(), self.last)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.taken, self.untaken, self.head = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 3)

    def forward(self, x):
        return self.head((self.taken(x) if x.abs().sum() > 0 else self.untaken(x)).relu())


def create_mlp(in_features=16, hidden_features=32, out_features=4, seed=0):
    torch.manual_seed(seed)
    layers = (
        nn.Linear(in_features, hidden_features),
        nn.Tanh(),
        nn.Linear(hidden_features, hidden_features),
        nn.Tanh(),
        nn.Linear(hidden_features, out_features),
    )
    return nn.Sequential(*layers)


def create_convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Conv2d(64, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)),
    )


def create_batch(step=0, in_features=16, out_features=4, row_count=32):
    """Return the inputs and targets of a fixed regression problem, seeded by ``step``."""
    x = torch.randn(row_count, in_features, generator=torch.Generator().manual_seed(step))
    return x, (x @ torch.randn(in_features, out_features, generator=torch.Generator().manual_seed(-1)) / 3).tanh()


def train_mlp(model, optimizer, steps, start=0, on_step=None):
    """Train a model from `create_mlp` for ``steps`` batches from step ``start``, and return the last loss."""
    dtype = next(model.parameters()).dtype
    for step in range(start, start + steps):
        x, y = create_batch(step)
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.to(dtype)), y.to(dtype))
        loss.backward()
        optimizer.step()
        if on_step:
            on_step()
    return loss.item()


def _create_decoder(architecture, **overrides):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 8}
    config = getattr(transformers, f"{architecture}Config")(
        num_attention_heads=4, num_key_value_heads=2, **sizes | overrides
    )
    return getattr(transformers, f"{architecture}ForCausalLM")(config)


def create_model(name, seed=0, **overrides):
    """Return the model ``name`` and one batch of keyword arguments. ``overrides`` apply to its config."""
    import transformers as hf

    torch.manual_seed(seed)
    tokens = {"input_ids": torch.randint(3, 64, (4, 12))}
    encoder = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    pixels = {"pixel_values": torch.randn(4, 3, 16, 16)}
    if name in ("llama", "qwen3"):
        return _create_decoder(name.capitalize(), tie_word_embeddings=name == "qwen3", **overrides), tokens
    if name == "moe":
        return _create_decoder("Mixtral", **{"num_local_experts": 4, "num_experts_per_tok": 2} | overrides), tokens
    if name == "gpt2":
        config = hf.GPT2Config(
            n_embd=32, n_layer=2, n_head=4, vocab_size=64, n_positions=64, bos_token_id=1, eos_token_id=2
        )
        return hf.GPT2LMHeadModel(config), tokens
    if name == "bert":
        return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=64, **encoder | overrides)), tokens
    if name == "t5":
        config = hf.T5Config(
            d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, vocab_size=64, decoder_start_token_id=0
        )
        return hf.T5ForConditionalGeneration(config), {**tokens, "decoder_input_ids": torch.randint(3, 64, (4, 6))}
    if name == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **encoder)), pixels
    if name == "resnet":
        return hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1])
        ), pixels
    if name == "whisper":
        stack_sizes = {
            f"{stack}_{key}": size
            for stack in ("encoder", "decoder")
            for key, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
        }
        ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        config = hf.WhisperConfig(
            d_model=32, vocab_size=64, num_mel_bins=8, max_source_positions=10, **stack_sizes, **ids
        )
        inputs = {"input_features": torch.randn(4, 8, 20), "decoder_input_ids": tokens["input_ids"]}
        return hf.WhisperForConditionalGeneration(config), inputs
    if name == "encoder":
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        model = nn.TransformerEncoder(layer, 2)
        model.layers[1] = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)  # Not a copy of the first.
        return model, {"src": torch.randn(4, 12, 32)}
    if name == "bare":
        return BareLinear(), {"x": torch.randn(48, 32)}
    assert name == "branching"
    return Branching(), {"x": torch.randn(48, 16)}


MODEL_NAMES = [
    "llama",
    "qwen3",
    "moe",
    "gpt2",
    "bert",
    "t5",
    "vit",
    "resnet",
    "whisper",
    "encoder",
    "bare",
    "branching",
]


def randomize_biases(model):
    """Randomize the biases and running means of ``model``, so that a pruned channel is a nonzero constant."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.3)
    return model.eval()


def create_batches(name, count=6, **overrides):
    return [create_model(name, seed, **overrides)[1] for seed in range(1, count + 1)]


def create_correlated_inputs(row_count=256, in_features=16, seed=0):
    mixing = torch.randn(in_features, in_features, generator=torch.Generator().manual_seed(-2))
    return (
        torch.randn(row_count, in_features, generator=torch.Generator().manual_seed(seed)) @ mixing / in_features**0.5
    )


@functools.cache
def _get_trained_state():
    model = create_mlp(hidden_features=64)
    train_mlp(model, torch.optim.AdamW(model.parameters(), 1e-2), 300)
    return model.state_dict()


def create_trained_mlp():
    """Return an MLP that is trained on the regression problem of `create_batch`."""
    model = create_mlp(hidden_features=64)
    model.load_state_dict(_get_trained_state())
    return model


def compute_test_loss(model):
    """Return the loss of ``model`` on held-out rows of `create_batch`."""
    x, y = create_batch(10**6, row_count=1024)
    return F.mse_loss(model(x).detach(), y).item()


def create_quantized_model(name, pattern="2:4"):
    """Return the model ``name`` after `prune` and `quantize`, and a batch."""
    model, inputs = create_model(name)
    astra_fx.prune(randomize_biases(model) if name == "resnet" else model.eval(), [inputs], pattern, method="magnitude")
    astra_fx.quantize(model, [inputs])
    return model, inputs


@functools.cache
def _get_rotated_model(name, size):
    model, inputs = create_model(name)
    astra_fx.prune(randomize_biases(model), [inputs], rotate=size, tune=0)
    return model, inputs


def create_rotated_model(name="llama", size=8):
    """Return the model ``name`` after ``prune(rotate=size)``, and a batch."""
    return copy.deepcopy(_get_rotated_model(name, size))
