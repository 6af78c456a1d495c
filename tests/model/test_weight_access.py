import pytest
import torch

import astra_fx
from tests import models

X = models.create_batch()[0]
MUTATING_CALLS = {
    "sparsify": lambda model, path: astra_fx.sparsify(model),
    "prune": lambda model, path: astra_fx.prune(model, [X]),
    "accelerate": lambda model, path: astra_fx.accelerate(model),
    "save": astra_fx.save,
    "load": astra_fx.load,
    "export_onnx": lambda model, path: astra_fx.export_onnx(model, X, path),
}
READ_ONLY_CALLS = {
    "verify": lambda model, path: astra_fx.verify(model),
    "verify state_dict": lambda model, path: astra_fx.verify(model.state_dict()),
    "report": lambda model, path: astra_fx.report(model),
    "shrink": lambda model, path: astra_fx.shrink(model, X),
}


@pytest.fixture
def model(tmp_path):
    model = models.create_mlp()
    astra_fx.prune(model, [X], method="magnitude")
    astra_fx.save(model, tmp_path / "file")
    return model


def quantize_with_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    return model


@pytest.mark.parametrize("call", [*MUTATING_CALLS, *READ_ONLY_CALLS])
def test_public_functions_reject_a_model_on_the_meta_device(model, tmp_path, call):
    with pytest.raises(ValueError, match=r"0\.weight is on the meta device"):
        (MUTATING_CALLS | READ_ONLY_CALLS)[call](model.to("meta"), tmp_path / "file")


@pytest.mark.parametrize("call", [call for call in MUTATING_CALLS if call not in ("accelerate", "save")])
def test_mutating_functions_reject_a_quantized_model(model, tmp_path, call):
    original_bytes = (tmp_path / "file").read_bytes()
    with pytest.raises(ValueError, match=r"0\.weight is quantized"):
        MUTATING_CALLS[call](quantize_with_torchao(model), tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == original_bytes


@pytest.mark.parametrize("convert", [quantize_with_torchao, lambda model: model.to(torch.float8_e4m3fn)])
def test_verify_and_report_accept_a_quantized_model(model, convert):
    assert astra_fx.verify(convert(model))
    assert astra_fx.verify(model.state_dict())
    assert astra_fx.report(model)["0.weight"].sparsity >= 0.5
    assert not astra_fx.verify(model, "1:4")


@pytest.mark.parametrize(
    ("model", "data", "message"), [(torch.nn.ReLU(), X, "no parameters"), (models.create_mlp(), X[:0], "empty")]
)
def test_prune_rejects_an_empty_model_or_empty_data(model, data, message):
    with pytest.raises(ValueError, match=message):
        astra_fx.prune(model, [data])
