"""Third-party networks, implemented from their papers, for tests and benchmarks."""

from itertools import pairwise

import torch
from torch import nn


class EvenMaxPool(nn.Module):
    """Max pooling by two, after zeros before each odd axis, so that no voxel is dropped."""

    def forward(self, features):
        padding = [amount for length in reversed(features.shape[2:]) for amount in (length % 2, 0)]
        return nn.functional.max_pool3d(nn.functional.pad(features, padding), 2)


def build_conv5_fc3(spatial_shape, hidden_size=1300):
    """ClinicaDL's Conv5_FC3 (Wen et al. 2020), for images of `spatial_shape`."""
    layers = []
    for in_channels, out_channels in pairwise((1, 8, 16, 32, 64, 128)):
        layers += [
            nn.Conv3d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm3d(out_channels),
            nn.ReLU(),
        ]
        layers.append(EvenMaxPool())
    x, y, z = (-(-length // 32) for length in spatial_shape)
    head = [nn.Flatten(), nn.Dropout(), nn.Linear(128 * x * y * z, hidden_size), nn.ReLU()]
    return nn.Sequential(*layers, *head, nn.Linear(hidden_size, 50), nn.ReLU(), nn.Linear(50, 2))


class SFCN(nn.Module):
    """The Simple Fully Convolutional Network (Peng et al. 2021). It returns a list of one."""

    def __init__(self, spatial_shape, channels=(32, 64, 128, 256, 256, 64), class_count=40):
        super().__init__()
        layers = []
        for in_channels, out_channels in pairwise((1, *channels[:-1])):
            layers += [
                nn.Conv3d(in_channels, out_channels, 3, padding=1),
                nn.BatchNorm3d(out_channels),
            ]
            layers += [nn.MaxPool3d(2), nn.ReLU()]
        layers += [nn.Conv3d(*channels[-2:], 1), nn.BatchNorm3d(channels[-1]), nn.ReLU()]
        layers += [nn.AvgPool3d([length // 32 for length in spatial_shape]), nn.Dropout()]
        self.layers = nn.Sequential(*layers, nn.Conv3d(channels[-1], class_count, 1))

    def forward(self, images):
        return [self.layers(images).log_softmax(dim=1)]


def build_normalized_convolution(in_channels, out_channels, kernel_size):
    """DenseNet's order of layers: normalisation, activation, convolution."""
    return nn.Sequential(
        nn.BatchNorm3d(in_channels),
        nn.ReLU(inplace=True),
        nn.Conv3d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
    )


def build_stem(in_channels, out_channels, stride):
    return nn.Sequential(
        nn.Conv3d(in_channels, out_channels, 7, stride, padding=3, bias=False),
        nn.BatchNorm3d(out_channels),
        nn.ReLU(inplace=True),
        nn.MaxPool3d(3, stride=2, padding=1),
    )


def build_pooled_head(in_channels, out_channels):
    return nn.Sequential(
        nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(in_channels, out_channels)
    )


class DenseLayer(nn.Module):
    def __init__(self, in_channels, growth_rate):
        super().__init__()
        self.bottleneck = build_normalized_convolution(in_channels, 4 * growth_rate, 1)
        self.convolution = build_normalized_convolution(4 * growth_rate, growth_rate, 3)

    def forward(self, features):
        return torch.cat([features, self.convolution(self.bottleneck(features))], dim=1)


class DenseNet(nn.Sequential):
    """DenseNet-BC (Huang et al. 2017) in 3D. The defaults give MONAI's DenseNet121."""

    def __init__(self, stem_channels=64, growth_rate=32, block_depths=(6, 12, 24, 16)):
        layers = [build_stem(1, stem_channels, stride=2)]
        channels = stem_channels
        for block_index, depth in enumerate(block_depths):
            if block_index:
                layers.append(build_normalized_convolution(channels, channels // 2, 1))
                layers.append(nn.AvgPool3d(2))
                channels //= 2
            for _ in range(depth):
                layers.append(DenseLayer(channels, growth_rate))
                channels += growth_rate
        layers += [nn.BatchNorm3d(channels), nn.ReLU(inplace=True)]
        super().__init__(*layers, build_pooled_head(channels, 2))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.residual = nn.Sequential(
            nn.Conv3d(in_channels, out_channels, 3, stride, padding=1, bias=False),
            nn.BatchNorm3d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv3d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm3d(out_channels),
        )
        self.shortcut = nn.Identity()
        if stride > 1 or in_channels != out_channels:
            projection = nn.Conv3d(in_channels, out_channels, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm3d(out_channels))

    def forward(self, features):
        output = self.residual(features)
        output += self.shortcut(features)
        return output.relu_()


class ResNet(nn.Sequential):
    """ResNet (He et al. 2016) in 3D. The defaults give MONAI's resnet18 (stem stride 1)."""

    def __init__(self, stage_channels=(64, 128, 256, 512), stage_depth=2):
        channels = stage_channels[0]
        layers = [build_stem(1, channels, stride=1)]
        for stage_index, out_channels in enumerate(stage_channels):
            for block_index in range(stage_depth):
                stride = 2 if stage_index and not block_index else 1
                layers.append(ResidualBlock(channels, out_channels, stride))
                channels = out_channels
        super().__init__(*layers, build_pooled_head(channels, 2))


def build_instance_norm_network():
    """Strided convolutions with instance normalisation and PReLU."""
    layers = []
    for in_channels, out_channels in pairwise((1, 4, 8)):
        layers.append(nn.Conv3d(in_channels, out_channels, 3, stride=2, padding=1))
        layers += [nn.InstanceNorm3d(out_channels), nn.PReLU()]
    return nn.Sequential(*layers, build_pooled_head(8, 2))


class CustomSwish(torch.autograd.Function):
    """An activation that the network defines as an autograd function."""

    @staticmethod
    def forward(context, features):
        return features * features.sigmoid()


class SqueezeExcitationNetwork(nn.Module):
    """One inverted bottleneck of EfficientNet (Tan and Le 2019), between a stem and a head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ConstantPad3d((0, 1) * 3, 0.0), nn.Conv3d(1, 4, 3, stride=2))
        self.expansion = nn.Sequential(nn.Conv3d(4, 16, 1), nn.BatchNorm3d(16), nn.SiLU())
        self.depthwise = nn.Conv3d(16, 16, 3, padding=1, groups=16)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool3d(1), nn.Conv3d(16, 2, 1), nn.SiLU(), nn.Conv3d(2, 16, 1)
        )
        self.projection = nn.Conv3d(16, 4, 1)
        self.head = build_pooled_head(4, 2)

    def forward(self, images):
        features = self.stem(images)
        expanded = CustomSwish.apply(self.depthwise(self.expansion(features)))
        return self.head(features + self.projection(expanded * self.gate(expanded).sigmoid()))
