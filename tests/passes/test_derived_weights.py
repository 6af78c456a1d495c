"""Layers whose forward transforms the weight before the matmul."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import astra_fx
from tests import models, utils


class DerivedLinear(nn.Linear):
    def __init__(self, derive_weight):
        super().__init__(16, 32)
        self.derive_weight = derive_weight

    def forward(self, x):
        return F.linear(x, self.derive_weight(self.weight), self.bias)


ZERO_PRESERVING_LAYERS = {
    "scaled": lambda: DerivedLinear(lambda w: w * 0.5),
    "fake quantizer": lambda: DerivedLinear(lambda w: torch.fake_quantize_per_tensor_affine(w, 0.01, 0, -127, 127)),
    "straight through": lambda: DerivedLinear(lambda w: w + ((w * 50).round() / 50 - w).detach()),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(16, 32)),
    "legacy weight_norm": lambda: nn.utils.weight_norm(nn.Linear(16, 32)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(16, 32)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("layer_name", ZERO_PRESERVING_LAYERS)
def test_prune_calibrates_a_weight_with_a_zero_preserving_derivation(layer_name):
    errors, x = {}, models.create_correlated_inputs()
    for method in ("magnitude", "astra"):
        torch.manual_seed(0)
        model = nn.Sequential(ZERO_PRESERVING_LAYERS[layer_name](), nn.Tanh(), nn.Linear(32, 4)).eval()
        expected = model[0](x)
        report = astra_fx.prune(model, [x], method=method)
        errors[method] = utils.compute_relative_error(model[0](x), expected)
    assert utils.is_2_4((model[0](torch.eye(16)) - model[0].bias).T)
    assert "no data reached" not in str(report)
    assert errors["astra"] < 0.7 * errors["magnitude"]


def test_prune_preserves_the_solved_scale_under_weight_norm():
    reference, x = models.create_mlp(), models.create_correlated_inputs()
    parametrizations.weight_norm((normed := models.create_mlp())[0])
    for model in (reference, normed):
        astra_fx.prune(model, [x], include="0", tune=0)
    torch.testing.assert_close(normed[0].weight, reference[0].weight, atol=1e-4, rtol=1e-4)


def test_prune_skips_a_centered_weight_and_reports_the_reason():
    model = models.create_mlp()
    model[0] = DerivedLinear(lambda w: w - w.mean(1, keepdim=True))
    assert "fill its zeros" in str(astra_fx.prune(model, [models.create_correlated_inputs()]))
    assert list(astra_fx.verify(model).sparse) == ["2.weight"]
