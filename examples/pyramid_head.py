"""A box head on a feature pyramid, which learns to tell what colour of square a box holds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import regionops

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


class Detector(nn.Module):
    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 4, 4)
        self.stages = nn.ModuleList(nn.Conv2d(channels, channels, 2, 2) for _ in SCALES[1:])
        self.classify = nn.Linear(channels * 7 * 7, 3)

    def forward(self, images: Tensor, boxes: list[Tensor]) -> Tensor:
        pyramid = [self.stem(images)]
        for stage in self.stages:
            pyramid.append(stage(pyramid[-1].relu()))
        # One call for all levels. A level that no box uses gets a zero gradient, which distributed training needs.
        pooled = regionops.multiscale_roi_align(
            pyramid, boxes, 7, SCALES, sampling_ratio=2, aligned=True, canonical_scale=96
        )
        return self.classify(pooled.flatten(1))


def squares(count: int = 16, side: int = 256) -> tuple[Tensor, list[Tensor], Tensor]:
    images, colours, boxes = torch.randn(count, 3, side, side) / 4, torch.randint(3, (count,)), []
    for image, colour in zip(images, colours, strict=True):
        size = int(torch.randint(16, side - 16, ()))
        x, y = torch.randint(side - size, (2,)).tolist()
        image[colour, y : y + size, x : x + size] += 1
        boxes.append(torch.tensor([[x, y, x + size, y + size]], dtype=torch.float32))
    return images, boxes, colours


def main() -> None:
    torch.manual_seed(0)
    model = Detector()
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        images, boxes, colours = squares()
        optimiser.zero_grad()
        F.cross_entropy(model(images, boxes), colours).backward()
        optimiser.step()
    images, boxes, colours = squares(100)
    print(f"{int((model(images, boxes).argmax(1) == colours).sum())} of 100 new boxes are classified correctly")


if __name__ == "__main__":
    main()
