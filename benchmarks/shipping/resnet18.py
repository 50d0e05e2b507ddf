"""Exports ResNet-18 with the weights of timm/resnet18.a1_in1k (Apache-2.0): resnet18.py WEIGHTS OUTPUT.pt2

The submodules have the names that the weights file uses.
"""

import sys

import safetensors.torch
import torch
from torch import nn

LAYER_CHANNELS = [(64, 64), (64, 128), (128, 256), (256, 512)]  # input and output


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride=stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


def create_resnet18() -> nn.Module:
    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False))
    model.add_module("bn1", nn.BatchNorm2d(64))
    model.add_module("act1", nn.ReLU())
    model.add_module("pool", nn.MaxPool2d(3, stride=2, padding=1))
    for number, (in_channels, out_channels) in enumerate(LAYER_CHANNELS, start=1):
        layer = nn.Sequential(BasicBlock(in_channels, out_channels), BasicBlock(out_channels, out_channels))
        model.add_module(f"layer{number}", layer)
    model.add_module("mean", nn.AdaptiveAvgPool2d(1))
    model.add_module("flat", nn.Flatten())
    model.add_module("fc", nn.Linear(512, 1000))
    return model.eval()


def main(weights_path: str, output_path: str) -> None:
    model = create_resnet18()
    model.load_state_dict(safetensors.torch.load_file(weights_path))
    torch.manual_seed(0)
    torch.export.save(torch.export.export(model, (torch.randn(1, 3, 224, 224),)), output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
