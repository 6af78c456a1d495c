import math

import torch

from astra_fx.model.weight_stats import HistorySample
from astra_fx.runtime import history


def test_record_sample_does_not_synchronize():
    samples, values = [], torch.empty(8, 8, device="meta")  # Reading a meta tensor's value raises.
    history.record_sample(samples, 1, values.mean(), values, values)
    history.record_sample(samples, 2, math.nan, values, None)
    assert [(sample.step_count, sample.metrics.is_meta) for sample in samples] == [(1, True), (2, True)]


def test_read_samples_preserves_order():
    expected = [HistorySample(step_count, step_count + 0.5, 0.25, 0.75) for step_count in range(3)]
    samples = [
        expected[0],
        *(history.DeviceSample(step_count, torch.tensor(metrics)) for step_count, *metrics in expected[1:]),
    ]
    assert history.read_samples(samples) == expected
    assert samples == expected
