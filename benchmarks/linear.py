"""Linear layers on the CPU kernels, against the fastest dense implementation of the same dtype in the same run.

python benchmarks/linear.py [--shapes 1536x576 ...] [--tokens 1 8 ...]

Each case cycles through copies of the weight, so that few tokens read their weights from memory. oneDNN has prepacked
weights, which is what inductor's freezing compiles to. In int8, oneDNN and onnxruntime get inputs that are quantized
already, while our times include quantizing them.
"""

from __future__ import annotations

import argparse
import copy
import functools
import time
from collections.abc import Callable

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import astra_fx
from astra_fx.kernels.cpu.gemm import CpuDenseInt8Kernel
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.kernels.packed_tensor import PackedTensor

MatmulFunction = Callable[[Tensor], object]
MANY_TOKENS, FEW_COPIES = 64, 8


def measure_best_seconds(
    runs: dict[str, Callable[[], object]], round_count: int = 3, repeat_count: int = 2
) -> dict[str, float]:
    """Return the minimum time of each run. A pause between runs lets the previous one's threads stop spinning."""
    best_seconds = dict.fromkeys(runs, float("inf"))
    for _ in range(round_count):
        for name, run in runs.items():
            time.sleep(0.06)
            for _ in range(repeat_count):
                start = time.perf_counter()
                run()
                best_seconds[name] = min(best_seconds[name], time.perf_counter() - start)
    return best_seconds


def run_layers(layers: list[MatmulFunction], x: Tensor) -> None:
    for layer in layers:
        layer(x)


def create_onnxruntime_matmuls(weight: Tensor, count: int) -> MatmulFunction:
    helper, types, indices = onnx.helper, onnx.TensorProto, range(count)
    operator, input_type, output_type = (
        ("MatMul", types.FLOAT, types.FLOAT)
        if weight.is_floating_point()
        else ("MatMulInteger", types.UINT8, types.INT32)
    )
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", f"w{i}"], [f"y{i}"]) for i in indices],
        "layers",
        [helper.make_tensor_value_info("x", input_type, ["tokens", weight.shape[1]])],
        [helper.make_tensor_value_info(f"y{i}", output_type, None) for i in indices],
        # Distinct values, or the runtime would keep one copy.
        [onnx.numpy_helper.from_array(weight.T.roll(i, 0).numpy(), f"w{i}") for i in indices],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x.numpy()})


def create_onednn_matmul(weight: Tensor) -> MatmulFunction:
    if weight.is_floating_point():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, MANY_TOKENS)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
    packed, scales = torch.ops.onednn.qlinear_prepack(weight, None), torch.ones(len(weight))
    settings = (scales, torch.zeros(1, dtype=torch.long), None, 1.0, 0, torch.float32, "none", [], "")
    return lambda x: torch.ops.onednn.qlinear_pointwise(x, 1.0, 128, packed, *settings)


def create_sparse_layer(out_features: int, in_features: int, pattern: str, dtype_name: str) -> nn.Module:
    layer, data = nn.Linear(in_features, out_features, bias=False), [torch.randn(256, in_features)]
    astra_fx.prune(layer, data, pattern, method="magnitude", include="weight")
    if dtype_name == "int8":
        astra_fx.quantize(layer, data)
    return astra_fx.accelerate(layer.bfloat16() if dtype_name == "bfloat16" else layer, force=True)


def create_dense_int8_layer(layer: nn.Module) -> nn.Module:
    """Return the same int8 weight on the dense int8 kernel."""
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False)
    PackedModule.install_weight(
        [dense], PackedTensor.from_dense(layer.weight.to_dense_tensor(), CpuDenseInt8Kernel, layer.descriptor.problem)
    )
    return dense


def compare_kernels(
    dtype_name: str, patterns: list[str], out_features: int, in_features: int, arguments: argparse.Namespace
) -> None:
    dtype = getattr(torch, dtype_name)
    weight = torch.randint(-127, 127, (out_features, in_features)).to(dtype)
    layers = {pattern: create_sparse_layer(out_features, in_features, pattern, dtype_name) for pattern in patterns}
    if dtype_name == "int8":
        layers["CPU dense int8"] = create_dense_int8_layer(layers[patterns[0]])
    copy_count = max(FEW_COPIES, (arguments.megabytes << 20) // weight.nbytes)
    copies = {name: [copy.deepcopy(layer) for _ in range(copy_count)] for name, layer in layers.items()}
    if dtype_name != "bfloat16" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        copies["oneDNN"] = [create_onednn_matmul(weight) for _ in range(copy_count)]
    if dtype_name != "int8":
        copies["eager"] = [
            functools.partial(torch.nn.functional.linear, weight=weight.clone()) for _ in range(copy_count)
        ]
    sessions = (
        {}
        if dtype_name == "bfloat16"
        else {count: create_onnxruntime_matmuls(weight, count) for count in (copy_count, FEW_COPIES)}
    )
    for token_count in arguments.tokens:
        count = copy_count if token_count < MANY_TOKENS else FEW_COPIES
        x = torch.randn(token_count, in_features, dtype=torch.float32 if dtype_name == "int8" else dtype)
        baseline_input = torch.randint(256, x.shape, dtype=torch.uint8) if dtype_name == "int8" else x
        runs = {
            name: functools.partial(run_layers, layer_copies[:count], x if name in layers else baseline_input)
            for name, layer_copies in copies.items()
        }
        if sessions:
            runs["onnxruntime"] = functools.partial(sessions[count], baseline_input)
        times = measure_best_seconds(runs, round_count=4, repeat_count=4)
        baseline = min(times.keys() - set(patterns), key=times.__getitem__)
        ratios = ", ".join(f"{pattern} {times[baseline] / times[pattern]:.2f}x" for pattern in patterns)
        print(
            f"{dtype_name} {out_features}x{in_features}, {token_count:3} tokens: "
            f"{ratios} over {baseline}, {times[baseline] / count * 1e6:.0f} us",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    cases = {"int8": ["2:4", "4:16"], "bfloat16": ["2:4"], "float32": ["2:4"]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["1536x576", "768x3072", "2048x2048"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 512])
    parser.add_argument("--dtypes", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--megabytes", type=int, default=256, help="of dense weights in a case with few tokens")
    arguments = parser.parse_args()
    for dtype_name in arguments.dtypes:
        for shape in arguments.shapes:
            compare_kernels(dtype_name, cases[dtype_name], *map(int, shape.split("x")), arguments)


if __name__ == "__main__":
    main()
