import torch
from reference import max_pool as reference

import regionops

from .sample import CHANNELS, Sample, bad

# kernel_size, stride, padding, dilation, ceil_mode
WINDOWS = [
    (3, 2, 1, 1, False),
    (2, (), 0, 1, False),
    (5, 1, 2, 1, False),
    (3, 2, 0, 1, True),
    ((2, 4), (3, 1), (1, 2), 1, True),
    ([3], [1], [1], [2], False),
    ((3, 2), (2, 3), 1, (3, 2), True),
    (1, 2, 0, 1, False),
    (2, 5, 1, 1, True),
    (17, 3, 8, 1, False),
]


def sample(name, shape, windows, size="medium", values="grid"):
    return Sample(
        f"max_pool2d-{name}",
        [shape],
        (),
        lambda x: regionops.max_pool2d(x, *windows),
        lambda x, coord_dtype: reference.max_pool2d_with_indices(x, *windows)[0],
        size,
        values,
    )


def samples():
    yield sample("small", (2, 2, 5, 6), WINDOWS[0], "small", "noise")
    for channels in CHANNELS:
        yield sample(f"c{channels}", (2, channels, 9, 21), WINDOWS[channels % len(WINDOWS)])
    for number, windows in enumerate(WINDOWS):
        yield sample(f"windows{number}", (1, 3, 41, 70), windows)
    yield sample("three-dims", (5, 12, 13), WINDOWS[0])
    yield sample("global", (2, 20, 7, 7), (7, (), 0, 1, False))
    yield sample("only-padding", (1, 3, 2, 2), (2, 1, 1, 3, False))
    yield sample("wide", (1, 2, 5, 1300), WINDOWS[0])
    yield sample("many-planes", (3, 70, 6, 5), WINDOWS[0])
    for number in (0, 1, 8, 9):
        yield sample(f"tall{number}", (1, 5, 400, 45), WINDOWS[number])
    for stride in (3, 4):  # Dilated windows that interleave, and ones that share pixels.
        for shape in ((2, 9, 20, 23), (1, 2, 300, 290)):
            yield sample(f"stride{stride}-dilation2-c{shape[1]}", shape, (3, stride, 1, 2, False))
    yield sample("wide-stride1", (1, 9, 6, 300), (3, 1, 1, 1, False))
    yield sample("no-images", (0, 3, 4, 4), WINDOWS[1])
    yield sample("no-images-stride1", (0, 3, 4, 4), WINDOWS[2])
    yield sample("busy", (1, 3, 230, 250), WINDOWS[0], "large")
    yield sample("busy-small-planes", (5, 61, 15, 16), WINDOWS[0], "large")
    yield sample("busy-deep", (2, 48, 70, 30), WINDOWS[2], "large")


def bad_calls():
    x, call = torch.zeros(1, 2, 4, 4), regionops.max_pool2d
    yield bad(r"max_pool2d: input must have shape \[C, H, W\] or \[N, C, H, W\]", call, x[0, 0], 2)
    yield bad("max_pool2d: input must be float16, .* but got uint8", call, x.byte(), 2)
    yield bad("max_pool2d: kernel_size must be at least 1", call, x, 0)
    yield bad("max_pool2d: stride must be at least 1", call, x, 2, 0)
    yield bad("max_pool2d: dilation must be one int or 2 ints", call, x, 2, dilation=(1, 1, 1))
    yield bad("max_pool2d: padding must be at most half of kernel_size", call, x, 3, padding=2)
    yield bad("max_pool2d: the output would be empty", call, x, 5)
    call, grad = regionops.max_pool2d_with_indices_backward, torch.zeros(1, 2, 2, 2)
    windows = (2, 2, 0, 1, False)
    yield bad(r"grad_output must have shape \[1, 2, 2, 2\]", call, x, x, *windows, grad.long())
    yield bad(r"indices must have shape \[1, 2, 2, 2\]", call, grad, x, *windows, x.long())
    yield bad("indices must be int64, or uint8 if compact, but got int32", call, grad, x, *windows, grad.int())
    yield bad("grad_output must have the input's dtype", call, grad.half(), x, *windows, grad.long())
