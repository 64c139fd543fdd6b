import math

import torch
from reference import point_cloud as reference

import regionops

from .sample import CHANNELS, Sample, bad, seeded, uniform

OPENPCDET = {"z_origin": "center", "margin": 1e-5}


def scene(name, boxes, points, extent=4.0):
    generator = seeded(name)
    centres = uniform(generator, -extent, extent, boxes, 2)
    rois = torch.cat(
        [
            centres,
            uniform(generator, -1, 0, boxes, 1),
            uniform(generator, 1, 4, boxes, 3),
            uniform(generator, -math.pi, math.pi, boxes, 1),
        ],
        1,
    )
    pts = uniform(generator, -1, 1, points, 3) * torch.tensor([extent + 1, extent + 1, 1.5])
    return rois, pts


def roiaware(name, boxes, points, channels, out_size, cap=None, mode="max", size="medium", extent=4.0, **box):
    return Sample(
        f"roiaware_pool3d-{name}-{mode}",
        [(points, channels)],
        scene(name, boxes, points, extent),
        lambda x, rois, pts: regionops.roiaware_pool3d(rois, pts, x, out_size, cap, mode, **box),
        lambda x, rois, pts, **kwargs: (
            reference.roiaware_pool3d(rois, pts, x, out_size, cap or min(points, 400) + 1, mode, **box, **kwargs).pooled
        ),
        size,
        "noise" if size == "small" or mode == "avg" else "grid",
    )


def sparse(mode):
    def theirs(x, rois, pts, coord_dtype):
        dense = reference.roiaware_pool3d(rois, pts, x, 2, 41, mode, coord_dtype=coord_dtype)
        return dense.pooled[dense.pts_idx_of_voxels[..., 0] > 0]

    def ours(x, rois, pts):
        return regionops.voxel_pool(regionops.roi_voxelize(rois, pts, 2), x, mode)

    return Sample(f"voxel_pool-{mode}", [(40, 2)], scene("sparse", 3, 40, 1.0), ours, theirs, "small")


def roipoint(name, boxes, points, channels, count, size="medium", extent=4.0, **box):
    rois, pts = scene(name, 2 * boxes, 2 * points, extent)
    rois[::4, 2] += 50  # Empty.
    return Sample(
        f"roipoint_pool3d-{name}",
        [(2, points, channels)],
        (pts.view(2, points, 3), rois.view(2, boxes, 7)),
        lambda x, pts, rois: regionops.roipoint_pool3d(pts, x, rois, count, **box)[0],
        lambda x, pts, rois, **kwargs: reference.roipoint_pool3d(pts, x, rois, count, **box, **kwargs)[0],
        size,
    )


def samples():
    for mode in ("max", "avg"):
        yield roiaware("small", 3, 40, 2, 2, mode=mode, size="small", extent=1.0)
        yield sparse(mode)
        for channels in CHANNELS:
            cap, box = [None, 2, 5][channels % 3], OPENPCDET if channels % 2 else {}
            yield roiaware(f"c{channels}", 6, 900, channels, (3, 2, 4), cap, mode, **box)
        yield roiaware("keeps-nothing", 3, 100, 4, 2, 1, mode)
        yield roiaware("one-voxel", 4, 300, 4, 1, None, mode, extent=1.0)
        yield roiaware("long-grid", 2, 2000, 3, (300, 2, 40), 4, mode, extent=1.0)
        yield roiaware("no-boxes", 0, 50, 4, 2, mode=mode)
        yield roiaware("no-points", 3, 0, 4, 2, mode=mode)
        yield roiaware("busy", 60, 20000, 16, 6, 128, mode, "large", extent=9.0)
    yield roiaware("crowded-voxels", 3, 6000, 2, 2, 300, extent=1.0)
    yield roiaware("many-points", 12, 33000, 4, 4, 9, extent=9.0)
    yield roiaware("crowded-box", 3, 33000, 1, 5, 40, extent=1.0)
    yield roipoint("crowded-box", 3, 33000, 1, 50, extent=1.0)
    yield roipoint("small", 3, 20, 2, 4, "small", extent=1.0)
    yield roipoint("repeats", 5, 300, 14, 64, **OPENPCDET)
    yield roipoint("repeats-often", 3, 4, 5, 3000, extent=0.5)
    yield roipoint("repeats-wide-rows", 3, 6, 137, 200, extent=0.5)
    yield roipoint("truncates", 5, 3000, 1, 20)
    yield roipoint("no-points", 2, 0, 30, 4)
    yield roipoint("busy", 20, 5000, 30, 128, "large")


def bad_calls():
    rois, pts, x, call = torch.zeros(2, 7), torch.zeros(5, 3), torch.zeros(5, 4), regionops.roiaware_pool3d
    yield bad(r"rois must have shape \[R, 7\] .* but got \[2, 6\]", call, rois[:, :6], pts, x, 2)
    yield bad(r"pts must have shape \[P, 3\], but got \[5, 4\]", call, rois, x, x, 2)
    yield bad("roiaware_pool3d: pts_feature must have shape .* each of the 5 points", call, rois, pts, x[:4], 2)
    yield bad("pts_feature must be float16, .* but got int64", call, rois, pts, x.long(), 2)
    yield bad("out_size must be one int or 3 ints", call, rois, pts, x, (2, 2))
    yield bad("out_size must be at least 1", call, rois, pts, x, 0)
    yield bad("must have fewer than 2\\^60 voxels", call, rois, pts, x, 2**30)
    yield bad("max_pts_per_voxel must be at least 1, but got 0", call, rois, pts, x, 2, 0)
    yield bad("roiaware_pool3d: mode must be 'max' or 'avg', but got 2", call, rois, pts, x, 2, None, 2)
    yield bad("z_origin must be 'bottom' or 'center', but got 'top'", call, rois, pts, x, 2, z_origin="top")
    yield bad("margin must be finite", call, rois, pts, x, 2, margin=math.nan)
    call, numbers = regionops.roi_voxelize, torch.zeros(2).long()
    yield bad("roi_batch and pts_batch must be given together", call, rois, pts, 2, roi_batch=numbers)
    yield bad(r"pts_batch must have shape \[P\]", call, rois, pts, 2, roi_batch=numbers, pts_batch=numbers)
    yield bad(r"points_in_boxes_part: points must have shape \[B, P, 3\]", regionops.points_in_boxes_part, pts, rois)
    call = regionops.points_in_boxes_all
    yield bad(r"points_in_boxes_all: boxes must have shape \[B, R, 7\]", call, pts[None], rois[:, None])
    call = regionops.roipoint_pool3d
    yield bad("roipoint_pool3d: point_features must have shape", call, pts[None], x, rois[None])
    yield bad("num_sampled_points must be at least 1", call, pts[None], x[None], rois[None], 0)
    call = torch.ops.regionops.voxel_pool_backward
    yield bad(r"voxel_pool_backward: grad_output must have shape \[1, 4\]", call, x, 5, numbers, numbers, None, [])
