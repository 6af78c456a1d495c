"""The dense int8 baselines. They need ``pip install openvino nncf gguf``, and llama.cpp's ``llama-bench`` on PATH."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from workloads import Batch, Predictor, Workload, load_dense_model

from astra_fx.integrations.onnxruntime_baseline import write_int8_model


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)))[0]


def to_arrays(batch: Batch) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def create_session_predictor(path: Path, library_path: Path | None = None) -> Predictor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    if library_path:
        options.register_custom_ops_library(str(library_path))
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: session.run(None, to_arrays(batch))[0]


def create_onnxruntime_predictor(workload: Workload, cache_directory: Path) -> Predictor:
    path = cache_directory / f"{workload.name}-onnxruntime.onnx"
    if not path.exists():
        model, batches = load_dense_model(workload.name), workload.calibration
        if not write_int8_model(model, batches, path, output_count=1, is_dynamic="input_ids" in batches[0]):
            path.unlink()
            raise RuntimeError(f"onnxruntime's optimizers failed on {workload.name}")
    return create_session_predictor(path)


def create_openvino_predictor(workload: Workload, cache_directory: Path, example: Batch | None = None) -> Predictor:
    """NNCF quantizes the model. With ``example``, it is compiled for that size alone, which is fastest."""
    import openvino

    path = cache_directory / f"{workload.name}-openvino.xml"
    if not path.exists():
        import nncf

        batches = workload.calibration[::3]
        wrapper = FirstOutput(load_dense_model(workload.name), list(batches[0])).eval()
        model = openvino.convert_model(wrapper, example_input=tuple(batches[0].values()))
        dataset = nncf.Dataset(batches, lambda batch: list(to_arrays(batch).values()))
        model_type = None if workload.name == "resnet" else nncf.ModelType.TRANSFORMER
        openvino.save_model(nncf.quantize(model, dataset, model_type=model_type, subset_size=len(batches)), path)
    model = openvino.Core().read_model(path)
    if example:
        model.reshape({index: list(tensor.shape) for index, tensor in enumerate(example.values())})
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    settings["ENABLE_CPU_PINNING"] = False  # Pinning would confine the other runtimes in this process.
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    return lambda batch: request.infer(list(to_arrays(batch).values()))[0]


def write_gguf(name: str, path: Path) -> None:
    """Write a Llama's weights in Q8_0. The file serves only for timing: it has no tokenizer."""
    import gguf

    model = load_dense_model(name)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for parameter_name, parameter in model.named_parameters():
        dtype = gguf.GGMLQuantizationType["Q8_0" if parameter.dim() == 2 else "F32"]
        data = gguf.quantize(parameter.detach().numpy(), dtype)
        writer.add_tensor(names.get_name(parameter_name, [".weight"]), data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_llama_cpp(name: str, cache_directory: Path, token_count: int) -> float:
    """Return the best seconds per generated token."""
    path = cache_directory / f"{name}-q8_0.gguf"
    if not path.exists():
        write_gguf(name, path)
    options = f"-p 0 -n {token_count} -r 3 -t {torch.get_num_threads()} -o json".split()
    output = subprocess.run(["llama-bench", "-m", path, *options], capture_output=True, check=True).stdout
    return 1 / max(json.loads(output)[0]["samples_ts"])
