"""``compile=True``: every request runs a graph from the warm-up, or eagerly, and none compiles."""

# ruff: noqa: F811 - fixtures are imported
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters

import astra_fx
from tests import models, utils
from tests.inference.fusion.harness import programs, requires_cpu_kernels, without_compiler  # noqa: F401
from tests.integrations.checkpoints import create_tokenizer

pytestmark = [requires_cpu_kernels, pytest.mark.usefixtures("without_compiler")]


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch.compiler.reset()


def save_packed_model(name, directory):
    model, inputs = models.create_model(name, num_hidden_layers=1)
    astra_fx.prune(model.eval(), [inputs], method="magnitude", tune=0)
    astra_fx.quantize(model, [inputs])
    model.save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)
    return directory


def test_encoder_serves_every_request_without_compiling(tmp_path, programs):
    pipeline = astra_fx.sentence_transformer(save_packed_model("bert", tmp_path), compile=True)
    model, graph_count = pipeline.transformers_model, counters["stats"]["unique_graphs"]
    eager = copy.deepcopy(model)

    def check_request(is_compiled, *args, **kwargs):
        programs.clear()
        output = model(*args, **kwargs)[0]
        assert bool(programs) == is_compiled
        assert utils.compute_relative_error(output, eager(*args, **kwargs)[0]) < 0.02
        return output

    for batch_size, length in [(1, 1), (1, 9), (5, 1), (4, 4), (9, 33)]:
        input_ids = torch.randint(3, 64, (length, batch_size)).T
        mask = (torch.arange(length) <= 2 * torch.arange(batch_size)[:, None]).long()
        check_request(True, input_ids)
        ThreadPoolExecutor(1).submit(check_request, True, input_ids, mask).result()
        with torch.inference_mode():
            check_request(True, input_ids=input_ids.clone(), token_type_ids=mask, return_dict=True)
    check_request(False, input_ids, output_hidden_states=True)
    assert check_request(False, inputs_embeds=torch.randn(2, 3, 32, requires_grad=True)).requires_grad
    programs.clear()
    assert pipeline.predict([("a b", "c"), ("a", "b")]).shape == (2, 2)
    assert programs
    for module in (model, eager):
        module.bert.encoder.layer[0].output.register_forward_hook(lambda module, inputs, output: -output)
    check_request(False, input_ids)
    assert counters["stats"]["unique_graphs"] == graph_count


def test_generation_runs_compiled_graphs_and_compiles_none(tmp_path, programs):
    model = astra_fx.from_pretrained(save_packed_model("llama", tmp_path), compile=True)
    eager, graph_count = copy.deepcopy(model), counters["stats"]["unique_graphs"]
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0, "output_logits": True}
    for batch_size, length in [(1, 2), (4, 11)]:
        input_ids, mask = torch.randint(3, 64, (batch_size, length)), torch.ones(batch_size, length, dtype=torch.long)
        mask[1:, :3] = 0
        programs.clear()
        actual, expected = (
            torch.stack(item.generate(input_ids, attention_mask=mask, return_dict_in_generate=True, **options).logits)
            for item in (model, eager)
        )
        assert utils.compute_relative_error(actual, expected) < 0.03
        assert len(programs) == 3 * 2
    assert counters["stats"]["unique_graphs"] == graph_count
