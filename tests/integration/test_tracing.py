"""opcheck, torch.compile, torch.export, autocast and ONNX."""

import pytest
import torch
from catalog import SMALL_SAMPLES
from catalog.point_cloud import scene
from catalog.roi_align import random_rois
from helpers import assert_matches, assert_same, channels_last, noise
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import regionops

each_operator = pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=str)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "regionops":
            self.calls[op, str(tree_map_only(torch.Tensor, torch.Tensor.stride, args))] = args
        return op(*args, **(kwargs or {}))


def every_kind_of_call():
    with Recorder() as recorder:
        for sample in SMALL_SAMPLES:
            features = [channels_last(x) for x in sample.features(torch.float32)]
            sample(*features)
            output = sample(*(x.requires_grad_() for x in features))
            grad = noise(*output.shape).requires_grad_()
            torch.autograd.grad(output, features, grad, create_graph=True)[0].sum().backward()
        x, (rois, pts) = noise(2, 5, 6), scene("calls", 3, 20, 1.0)
        pooled, indices = regionops.max_pool2d_with_indices(x.clone().requires_grad_(), 2, ceil_mode=True)
        regionops.max_pool2d_with_indices(x, 2, ceil_mode=True, out=(pooled.detach(), indices))
        regionops.max_pool2d_with_indices_backward(pooled.detach(), x, 2, 2, 0, 1, True, indices, out=x.clone())
        regionops.upsample_bicubic2d(x[None], (5, 6), out=x[None].clone())
        regionops.upsample_bicubic2d_backward(x[None], (5, 6), (1, 2, 5, 6), False, out=x[None].clone())
        regionops.points_in_boxes_all(pts[None], rois[None])
        regionops.points_in_boxes_part(pts[None], rois[None])
    return recorder.calls


def test_opcheck_of_every_operator():
    calls = every_kind_of_call()
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("regionops::")}
    assert {op.name() for op, _ in calls} == defined - {"regionops::_instruction_set"}
    for (op, _), args in calls.items():
        first, *rest = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
        if not op._schema.is_mutable and op._schema.arguments[0].name not in ("rois", "points", "indices"):
            first = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, first)
        torch.library.opcheck(op, (first, *rest))


def grown(sample, features, by):
    """Other sizes for the same call."""
    if features[0].dim() == 4:
        return [torch.nn.functional.pad(x, (0, 3 * by, 0, 5 * by), value=0.5).repeat(1, 1 + by, 1, 1) for x in features]
    return [torch.cat([x] * (1 + by), -1) for x in features]


@each_operator
def test_compiles_once_for_all_sizes(sample):
    torch.compiler.reset()
    compiled = torch.compile(sample.ours, fullgraph=True, dynamic=True)
    for by in (7, 8):
        features = [x.requires_grad_() for x in grown(sample, sample.features(torch.float32), by)]
        with torch.compiler.set_stance("default" if by == 7 else "fail_on_recompile"):
            output = compiled(*features, *sample.geometry)
        expected = sample(*features)
        assert_same(output, expected)
        assert_same(*(torch.autograd.grad(y, features, noise(*y.shape)) for y in (output, expected)))


@each_operator
def test_exports_saves_and_still_trains(sample, tmp_path):
    features = sample.features(torch.float32)
    torch.export.save(torch.export.export(Call(sample.ours), (*features, *sample.geometry)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    features = [(2 * x).requires_grad_() for x in features]
    output, expected = loaded(*features, *sample.geometry), sample(*features)
    assert_same(output, expected)
    assert_same(*(torch.autograd.grad(y.sum(), features) for y in (output, expected)))


@each_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_leaves_features_and_boxes_alone(sample, dtype):
    features = sample.features(dtype)
    with torch.autocast("cpu"):
        output = sample(*features)
    assert_same(output, sample(*features))


@pytest.mark.parametrize("sample", [s for s in SMALL_SAMPLES if not s.name.startswith(("roiaware", "voxel"))], ids=str)
def test_meta_tensors(sample):
    features = sample.features(torch.float16)
    output = sample.ours(*(t.to("meta") for t in (*features, *sample.geometry)))
    assert (output.shape, output.dtype, output.is_meta) == (sample(*features).shape, torch.float16, True)


def test_exports_to_standard_onnx():
    import onnxruntime

    def model(x, rois):
        return (
            regionops.roi_align(x, rois, (3, 2), 0.5, 2, True),
            regionops.roi_align(x, [rois[:2, 1:], rois[2:, 1:]], 3),
            regionops.multiscale_roi_align(
                [x, x[..., ::2, ::2]], rois, 2, [0.5, 0.25], canonical_scale=6, canonical_level=2
            ),
            regionops.upsample_bicubic2d(x, (7, 23)),
            regionops.upsample_bicubic2d(x, (7, 23), align_corners=True),
            regionops.upsample_bicubic2d(x, scale_factor=(0.7, 1.45)),
            regionops.upsample_bicubic2d(x, (4, 6), antialias=True),
            regionops.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            *regionops.max_pool2d_with_indices(x, 2, dilation=2),
        )

    inputs = noise(2, 3, 10, 13), random_rois("onnx", 9, (2, 3, 10, 13))
    exported = torch.onnx.export(Call(model).eval(), inputs, verbose=False).model_proto
    assert {node.domain for node in exported.graph.node} == {""}
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    inputs = noise(2, 3, 10, 13, seed=1), inputs[1].flip(0)
    found = session.run(None, {arg.name: t.numpy() for arg, t in zip(session.get_inputs(), inputs, strict=True)})
    for theirs, ours in zip(found, model(*inputs), strict=True):
        assert_matches(torch.from_numpy(theirs).float(), ours)


def test_says_what_has_no_onnx_form():
    model = Call(lambda x, boxes: regionops.border_align(x, boxes, 2)).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="border_align has no standard ONNX form"):
        torch.onnx.export(model, (noise(1, 4, 3, 3), noise(1, 2, 4)), verbose=False)
