"""Peers outside eager PyTorch."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .workload import Function, Peer


def compiled(function: Function) -> Peer:
    def make() -> Function:
        torch.compiler.reset()
        importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
        return torch.compile(function, dynamic=False)

    return Peer("torch.compile", make)


def onnx_peers(op: str, x: Tensor, constants: list[Tensor | None], **attributes: Any) -> list[Peer]:
    """ONNX Runtime and OpenVINO on one node. ONNX has no channels-last form, and both compute in float32."""
    if not (x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()):
        return []

    def model() -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        names = ["" if value is None else f"constant{i}" for i, value in enumerate(constants)]
        graph = helper.make_graph(
            [helper.make_node(op, ["x", *names], ["y"], **attributes)],
            op,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, list(x.shape))],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * x.dim())],
            [
                numpy_helper.from_array(v.numpy(), name)
                for v, name in zip(constants, names, strict=True)
                if v is not None
            ],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()

    return [
        Peer("ONNX Runtime", lambda: _onnx_runtime(model), differentiable=False, prepare=Tensor.numpy),
        Peer("OpenVINO", lambda: _openvino(model), differentiable=False, prepare=Tensor.numpy),
    ]


def _onnx_runtime(model: Callable[[], bytes]) -> Function:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next contender.
    session = onnxruntime.InferenceSession(model(), options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def _openvino(model: Callable[[], bytes]) -> Function:
    import openvino

    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(
        core.read_model(model()), "CPU", config | {"ENABLE_CPU_PINNING": False}
    ).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]
