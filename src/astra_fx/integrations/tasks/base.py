"""The base class of tasks, which convert records to examples, batches, predictions and metrics."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from astra_fx._utils.model_calls import ProgressCallback, move_to_device
from astra_fx.calibration.batches import Forward
from astra_fx.integrations import hub
from astra_fx.integrations.data.columns import Columns, Schema, require_text, select_columns
from astra_fx.integrations.data.labels import LabelEncoder, LabelError
from astra_fx.integrations.data.media import MediaFile, Modality
from astra_fx.integrations.data.sources import DataSource, Record, reservoir_sample
from astra_fx.integrations.metrics import Metric, compute_perplexity

Batch = dict[str, Tensor]
_MAX_BATCH_CHARACTERS = 8192
"""Limit on the size of one batch, including padding."""
_COLUMN_PREVIEW_SIZE = 100
"""Number of leading records from which a source's columns are selected."""
_MAX_CHARACTERS_PER_TOKEN = 64
"""Far above any tokenizer's average, so truncating by characters removes only what token truncation would."""


class Example(NamedTuple):
    """The model inputs and the raw label parsed from the record at ``location``."""

    inputs: tuple[Any, ...]
    label: Any = None
    location: str = ""

    @property
    def size(self) -> int:
        """The total length of ``inputs``, in characters or tokens."""
        return sum(len(value) for value in self.inputs if isinstance(value, Sized))


@dataclass(frozen=True)
class TaskOptions:
    """The values of ``--length``, ``--field`` and ``--label``."""

    max_length: int = 512
    input_columns: tuple[str, ...] = ()
    label_column: str | None = None


class Task:
    """A subclass sets the class attributes, and implements `predict_batch` and `compute_fidelity_metrics`.

    It implements `compute_task_metrics` if it has labels, and `preprocess_examples` if its inputs are not plain text.
    """

    name: ClassVar[str]
    schemas: ClassVar[Sequence[Schema]]
    """The accepted input columns, with the most specific schema first."""
    label_columns: ClassVar[Sequence[str]] = ()
    """The conventional names of the label column."""
    modality: ClassVar[Modality | None] = None
    """The type of the first input, or None for text."""
    batch_size: ClassVar[int] = 32
    max_eval_examples: ClassVar[int] = 1000
    """Limit on the size of each held-out split of ``prune``."""
    has_class_labels: ClassVar[bool] = False
    """Whether labels refer to the classes in ``config.id2label``."""
    distillation_forward: Forward | None = None
    """Computes the output that distillation matches. If None, it matches the model's output."""

    def __init__(self, model: Any, model_directory: Path, options: TaskOptions) -> None:
        self.config, self.options = model.config, options
        if self.modality:
            self.modality.check_dependencies()
        self.processor = hub.load_processor(model_directory, is_text=not self.modality)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        limits = (options.max_length, max_positions, getattr(self.tokenizer, "model_max_length", None))
        self.max_length = min(limit for limit in limits if limit and limit > 0)

    @functools.cached_property
    def _label_encoder(self) -> LabelEncoder:
        return LabelEncoder(self.config.id2label)

    def sample_examples(self, source: DataSource, max_count: int) -> tuple[list[Example], int]:
        """Return a uniform sample of up to ``max_count`` examples of ``source``, and the total count."""
        return reservoir_sample(map(self._truncate_example, self._read_examples(source)), max_count)

    def truncate_text(self, value: Any, side: str = "right") -> Any:
        """Bound a string's length before tokenization, which needs hundreds of bytes per character."""
        if not isinstance(value, str):
            return value
        max_characters = _MAX_CHARACTERS_PER_TOKEN * max(self.max_length, 64)
        return value[-max_characters:] if side == "left" else value[:max_characters]

    def _truncate_example(self, example: Example) -> Example:
        side = getattr(self.tokenizer, "truncation_side", "right")
        inputs = tuple(self.truncate_text(value, side) for value in example.inputs)
        return example._replace(inputs=inputs, label=self.truncate_text(example.label))

    def _open_source(self, source: DataSource) -> tuple[Iterator[Record], Columns]:
        """Return the records of ``source``, and the columns to read from them."""
        requested = Columns(self.options.input_columns, self.options.label_column)
        known_columns = {name for schema in self.schemas for names in schema for name in names}
        known_columns.update(requested.inputs, self.label_columns, [requested.label] if requested.label else [])
        records = source.read_records(known_columns, self.modality)
        preview = list(itertools.islice(records, _COLUMN_PREVIEW_SIZE))
        try:
            columns = select_columns(preview, self.schemas, self.label_columns, requested)
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from error
        print(f"reading {source.name} with {columns}", file=sys.stderr)
        return itertools.chain(preview, records), columns

    def _read_examples(self, source: DataSource) -> Iterator[Example]:
        (records, columns), blank_count = self._open_source(source), 0
        for record in records:
            values = [record.fields.get(name) for name in columns.inputs]
            if all(isinstance(value, str) and not value.strip() for value in values):
                blank_count += 1
                continue
            label = record.fields.get(columns.label) if columns.label else None
            try:
                if self.modality:
                    values[0] = MediaFile.from_value(values[0], source.base_directory)
                for example in self.parse_record(values, None if label == "" else label, record):
                    if self.has_class_labels and example.label is not None:
                        self._label_encoder.observe_label(example.label)
                    yield example
            except TypeError as error:
                raise ValueError(
                    f"{record.location}, column {' and '.join(columns.inputs)}: {error}. "
                    f"Its columns are {', '.join(record.fields)}"
                ) from error
        if blank_count:
            source.notes.append(f"skipped {blank_count} examples whose text is blank")

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        """Yield the examples of ``record``, whose input columns hold ``values``. Raises TypeError for invalid ones."""
        inputs = tuple(value if isinstance(value, MediaFile) else require_text(value) for value in values)
        yield Example(inputs, label, record.location)

    def group_by_length(self, examples: Sequence[Example], batch_size: int | None = None) -> list[list[int]]:
        """Return the indices of ``examples`` in each batch. Similar lengths are batched together, as in serving."""
        can_pad = self.modality or getattr(self.tokenizer, "pad_token", None) is not None
        max_batch_size = (batch_size or self.batch_size) if can_pad else 1
        groups: list[list[int]] = []
        for index, example in sorted(enumerate(examples), key=lambda item: (len(item[1].inputs), item[1].size)):
            count = len(groups[-1]) if groups else max_batch_size
            if count >= max_batch_size or (count + 1) * example.size > _MAX_BATCH_CHARACTERS:
                groups.append([])
            groups[-1].append(index)
        return groups

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        """Return the processor's output for one batch of ``examples``. The default tokenizes texts or text pairs."""
        columns = [list(column) for column in zip(*(example.inputs for example in examples), strict=True)]
        options = {"padding": len(examples) > 1, "truncation": True, "max_length": self.max_length}
        return self.tokenizer(*columns, **options, **tokenizer_kwargs, return_tensors="pt")

    def create_batch(self, model: Any, examples: Sequence[Example]) -> Batch:
        """Return the keyword arguments of ``model.forward`` for calibration or distillation on ``examples``."""
        return prepare_model_inputs(self.preprocess_examples(examples), model)

    def create_batches(
        self, model: Any, examples: Sequence[Example], progress: ProgressCallback | None = None
    ) -> list[Batch]:
        """Return `create_batch` of each length group of ``examples``, in host memory."""
        return self._map_groups(
            lambda group: [move_to_device(self.create_batch(model, group), torch.device("cpu"))], examples, progress
        )

    def compute_logits(self, model: Any, examples: Sequence[Example]) -> Tensor:
        """Return the logits of one batch's ``examples``."""
        return model(**self.create_batch(model, examples))["logits"]

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> Sequence[Any]:
        """Return a compact prediction for each of one batch's ``examples``, from which the metrics are computed."""
        raise NotImplementedError

    def predict_examples(
        self, model: Any, examples: Sequence[Example], progress: ProgressCallback | None = None
    ) -> list[Any]:
        """Return the predictions of `predict_batch` in the order of ``examples``."""
        predictions = self._map_groups(functools.partial(self.predict_batch, model), examples, progress)
        indices = itertools.chain.from_iterable(self.group_by_length(examples))
        indexed_predictions = sorted(zip(indices, predictions, strict=True), key=operator.itemgetter(0))
        return [prediction for _, prediction in indexed_predictions]

    @torch.no_grad()
    def _map_groups(
        self,
        function: Callable[[list[Example]], Sequence[Any]],
        examples: Sequence[Example],
        progress: ProgressCallback | None,
    ) -> list[Any]:
        """Concatenate the results of ``function`` on each length group of ``examples``."""
        results: list[Any] = []
        groups = self.group_by_length(examples)
        for completed_count, indices in enumerate(groups, 1):
            results += function([examples[index] for index in indices])
            if progress:
                progress(completed_count, len(groups))
        return results

    def is_retrieval(self, examples: Sequence[Example]) -> bool:
        """Return whether ``examples`` are queries and a corpus."""
        return False

    def parse_target(self, example: Example) -> Any:
        """Convert ``example.label`` for `compute_task_metrics`. Raises ValueError or TypeError if it is invalid."""
        return example.label

    def parse_targets(self, examples: Sequence[Example]) -> list[Any] | None:
        """Return the targets, or None if no example has a label. Raises ValueError for a missing or invalid label."""
        if all(example.label is None for example in examples):
            return None
        targets = []
        for example in examples:
            if example.label is None:
                raise ValueError(f"{example.location} has no label, but other examples do")
            try:
                targets.append(self.parse_target(example))
            except LabelError as error:
                raise ValueError(f"{example.location} {error}") from error
            except (ValueError, TypeError) as error:
                raise ValueError(f"{example.location} has the label {example.label!r} ({error})") from error
        return targets

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        """Return the metrics of ``predictions`` against ``targets``, with the primary metric first."""
        raise NotImplementedError

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        """Return the metrics of ``predictions`` against ``dense_predictions``. Without labels, the first is primary."""
        raise NotImplementedError


def prepare_model_inputs(inputs: Mapping[str, Tensor], model: Any) -> Batch:
    """Move ``inputs`` to the device and dtype of ``model``, and drop ``token_type_ids`` unless it accepts them."""
    forward_parameters = inspect.signature(model.forward).parameters
    return {
        key: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for key, value in inputs.items()
        if isinstance(value, Tensor) and (key != "token_type_ids" or key in forward_parameters)
    }


class LanguageModelingTask(Task):
    """A self-supervised task scored by perplexity. `predict_batch` returns each summed loss and token count."""

    def parse_targets(self, examples: Sequence[Example]) -> list[Any]:
        return list(examples)

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [compute_perplexity(predictions)]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        return []
