"""Causal language modeling, on unstructured text or on conversations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from astra_fx._utils.model_calls import ProgressCallback
from astra_fx.integrations.data.columns import PROMPT, TARGET, TEXT, require_text
from astra_fx.integrations.data.sources import DataSource, Record, reservoir_sample
from astra_fx.integrations.data.token_sequences import create_token_sequences, generate_token_sequences
from astra_fx.integrations.tasks.base import Batch, Example, LanguageModelingTask

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


class CausalLM(LanguageModelingTask):
    """Text is split into token sequences. Each conversation or prompt-response pair is one sequence."""

    name = "causal text"
    schemas = ((_CHAT_COLUMNS,), (TEXT,), (("instruction",), ("input",), TARGET), (PROMPT, TARGET))
    batch_size = 1
    max_eval_examples = 32

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        content = values[0]
        if len(values) > 1:
            *prompt_parts, response = map(require_text, values)
            content = [
                {"role": "user", "content": "\n\n".join(filter(None, prompt_parts))},
                {"role": "assistant", "content": response},
            ]
        model_input = self._defer_tokenization(content) if isinstance(content, list) else require_text(content)
        yield Example((model_input,), None, record.location)

    def _defer_tokenization(self, turns: list[Any]) -> Callable[[], tuple[int, ...]]:
        """Validate ``turns`` and return a function that tokenizes them, which only sampled conversations need."""
        if not (turns and all(isinstance(turn, Mapping) and {"role", "from"} & set(turn) for turn in turns)):
            raise TypeError("expected a non-empty list of messages, each with a 'role' or 'from' key")
        messages = [
            turn
            if "role" in turn
            else {"role": _ROLE_ALIASES.get(turn["from"], turn["from"]), "content": require_text(turn.get("value"))}
            for turn in turns
        ]

        def tokenize_messages() -> tuple[int, ...]:
            if has_template := bool(self.tokenizer.chat_template):
                text = self.tokenizer.apply_chat_template(messages, tokenize=False)
            else:
                text = "\n".join(str(message.get("content") or "") for message in messages)
            encoding = self.tokenizer(self.truncate_text(text), add_special_tokens=not has_template, verbose=False)
            return tuple(encoding.input_ids[: self.max_length])

        return tokenize_messages

    def sample_examples(self, source: DataSource, max_count: int) -> tuple[list[Example], int]:
        examples = self._read_examples(source)
        if (first_example := next(examples, None)) is None:
            return [], 0
        is_text = isinstance(first_example.inputs[0], str)

        def iterate_inputs() -> Iterator[Any]:
            for example in itertools.chain([first_example], examples):
                if isinstance(example.inputs[0], str) != is_text:
                    expected, actual = ("text", "a conversation") if is_text else ("a conversation", "text")
                    raise ValueError(f"{example.location}: expected {expected} as in the first example, got {actual}")
                yield example.inputs[0]

        if is_text:
            sequences, total_count = create_token_sequences(
                iterate_inputs(), self.tokenizer, self.max_length, max_count
            )
        else:
            tokenize_functions, total_count = reservoir_sample(iterate_inputs(), max_count)
            sequences = [tokenize_messages() for tokenize_messages in tokenize_functions]
        return [Example((sequence,)) for sequence in sequences if len(sequence) > 1], total_count

    def generate_examples(self, model: Any, count: int, progress: ProgressCallback) -> list[Example]:
        """Return ``count`` token sequences sampled from ``model``."""
        sequences = generate_token_sequences(model, self.tokenizer, count, self.max_length, progress)
        return [Example((sequence,)) for sequence in sequences]

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Batch:
        sequences = [torch.tensor(example.inputs[0]) for example in examples]
        masks = [torch.ones_like(sequence) for sequence in sequences]
        return {
            "input_ids": pad_sequence(sequences, batch_first=True),
            "attention_mask": pad_sequence(masks, batch_first=True),
        }

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[tuple[float, int]]:
        batch = self.create_batch(model, examples)
        [logits], [tokens] = model(**batch, use_cache=False)["logits"], batch["input_ids"]
        return [(float(F.cross_entropy(logits[:-1].float(), tokens[1:], reduction="sum")), len(tokens) - 1)]
