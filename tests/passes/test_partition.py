"""Partitioning a model into sequential targets."""

from astra_fx.passes.capture import capture_graph
from astra_fx.passes.partition import partition_model
from tests import models


def test_partition_model_gives_one_four_stage_target_per_decoder_layer():
    model, inputs = models.create_model("llama")
    names = [name for name, _ in model.named_parameters() if "proj" in name]
    first, second = partition_model(capture_graph(model, ((), inputs)), names)

    def shorten_names(names):
        return sorted(name.split(".")[-2].removesuffix("_proj") for name in names)

    assert (first.path, second.path) == ("model.layers.0", "model.layers.1")
    assert list(map(shorten_names, second.stages)) == [["k", "q", "v"], ["o"], ["gate", "up"], ["down"]]
    assert (shorten_names(second.residual_weights), shorten_names(second.attention_weights)) == (
        ["down", "o"],
        ["k", "q", "v"],
    )
