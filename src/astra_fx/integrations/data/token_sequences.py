"""Fixed-length token sequences, from unstructured text or sampled from a causal language model."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from astra_fx._utils.model_calls import ProgressCallback
from astra_fx.integrations.data.sources import reservoir_sample

_CHUNK_CHARACTERS_PER_TOKEN = 16
"""Above any tokenizer's average, so that one text chunk fills several sequences."""
_MIN_TOKEN_COUNT = 4
_GENERATION_BATCH_SIZE = 40


def create_token_sequences(
    texts: Iterable[str], tokenizer: Any, max_length: int, max_count: int
) -> tuple[list[tuple[int, ...]], int]:
    """Return up to ``max_count`` sequences of the concatenated ``texts``, and an estimate of the total count.

    Each sequence includes the special tokens. Only a uniform sample of a long text's chunks is tokenized.
    """
    chunks, chunk_count = reservoir_sample(_split_chunks(texts, _CHUNK_CHARACTERS_PER_TOKEN * max_length), max_count)
    token_ids = array("l")
    for chunk in chunks:
        token_ids.extend(tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids)
    prefix, suffix = _find_special_tokens(tokenizer)
    if len(token_ids) < _MIN_TOKEN_COUNT:
        raise ValueError(f"expected at least {_MIN_TOKEN_COUNT} tokens of data, got {len(token_ids)}")
    # A short text still yields two sequences, so that one can be held out.
    length = max(2, min(max_length - len(prefix) - len(suffix), len(token_ids) // 2))
    offsets, sequence_count = reservoir_sample(range(0, len(token_ids) - length + 1, length), max_count)
    sequences = [(*prefix, *token_ids[offset : offset + length], *suffix) for offset in offsets]
    return sequences, sequence_count * chunk_count // len(chunks)


def _find_special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the token ids that ``tokenizer`` adds before and after a text."""
    text_ids, all_ids = (tokenizer("a", add_special_tokens=flag).input_ids for flag in (False, True))
    start = next(index for index in range(len(all_ids) + 1) if all_ids[index : index + len(text_ids)] == text_ids)
    return all_ids[:start], all_ids[start + len(text_ids) :]


def _split_chunks(texts: Iterable[str], chunk_size: int) -> Iterator[str]:
    """Join ``texts`` with newlines, and split before whitespace after about every ``chunk_size`` characters."""
    buffer = ""
    for index, text in enumerate(text for text in texts if text.strip()):
        buffer, start = f"{buffer}\n{text}" if index else text, 0
        while len(buffer) - start > 2 * chunk_size:
            whitespace = re.compile(r"(?<=\S)\s").search(buffer, start + chunk_size, start + 2 * chunk_size)
            end = whitespace.start() if whitespace else start + chunk_size
            yield buffer[start:end]
            start = end
        buffer = buffer[start:]
    yield buffer


@torch.no_grad()
def generate_token_sequences(
    model: Any, tokenizer: Any, count: int, length: int, progress: ProgressCallback
) -> list[tuple[int, ...]]:
    """Sample ``count`` sequences of ``length`` tokens from ``model``, with no prompt and a fixed seed."""
    candidate_ids = (tokenizer.bos_token_id, tokenizer.eos_token_id, model.config.bos_token_id, 0)
    start_id = next(token_id for token_id in candidate_ids if token_id is not None)
    generator = torch.Generator(model.device).manual_seed(0)
    sequences: list[tuple[int, ...]] = []
    while len(sequences) < count:
        batch_size = min(_GENERATION_BATCH_SIZE, count - len(sequences))
        tokens, cache = torch.full((batch_size, 1), start_id, device=model.device), None
        for position in range(1, length):
            output = model(tokens if cache is None else tokens[:, -1:], past_key_values=cache, use_cache=True)
            cache = getattr(output, "past_key_values", None)
            cdf = output.logits[:, -1].float().softmax(-1).cumsum(-1)
            quantiles = torch.rand(batch_size, 1, generator=generator, device=model.device) * cdf[:, -1:]
            tokens = torch.cat([tokens, torch.searchsorted(cdf, quantiles)], 1)
            progress(len(sequences) * length + (position + 1) * batch_size, count * length)
        sequences += map(tuple, tokens.tolist())
    return sequences
