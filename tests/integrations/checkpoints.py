"""Tiny Hugging Face model directories and data files."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from tests import models

WORDS = [f"w{index}" for index in range(60)]
LINES = [" ".join(random.Random(seed).choices(WORDS, k=20)) for seed in range(20)]
SHORT_RUN_OPTIONS = ["--length", "16", "--samples", "6"]
ENCODER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


def create_tokenizer(*, has_pair_template=False, **kwargs):
    """Return a tokenizer with `WORDS` from id 3. ``has_pair_template`` adds BERT-style special tokens."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "<unk>", *WORDS, "<mask>"])}
    tokenizer = Tokenizer(WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if has_pair_template:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
        kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens, **kwargs)


def save_checkpoint(directory, name, dtype=torch.float32):
    """Save the test model ``name`` and a tokenizer in ``directory``."""
    create_tokenizer().save_pretrained(directory)
    models.create_model(name)[0].to(dtype).save_pretrained(directory)
    return directory


def save_bert(directory, head="ForSequenceClassification", **kwargs):
    """Save a BERT whose initial weights are large enough for its outputs to depend on its inputs."""
    torch.manual_seed(0)
    create_tokenizer(has_pair_template=True).save_pretrained(directory)
    config = transformers.BertConfig(**{"vocab_size": 64, "initializer_range": 0.2} | ENCODER_CONFIG | kwargs)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(directory)
    return directory


def create_sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(3, 9))) for _ in range(count)]


def write_jsonl(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path
