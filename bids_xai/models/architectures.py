"""The layers of each built-in architecture, as specified in its paper."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor, nn

from bids_xai.models.spec import NetworkSpec

CONVOLUTIONS = {2: nn.Conv2d, 3: nn.Conv3d}
POOLS = {2: nn.MaxPool2d, 3: nn.MaxPool3d}


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class LayerBuilder:
    """Accumulates convolutional layers and tracks their number of output channels."""

    def __init__(self, channels: int, *, dimensions: int, width: float) -> None:
        self.channels = channels
        self.dimensions = dimensions
        self.width = width
        self.layers: list[nn.Module] = []

    def add_convolution(self, filters: int, kernel: int = 3, stride: int = 1) -> None:
        filters = scale_width(filters, self.width)
        convolution = CONVOLUTIONS[self.dimensions]
        self.layers.append(convolution(self.channels, filters, kernel, stride, kernel // 2))
        self.channels = filters

    def add_block(self, *filters: int, kernel: int = 3, stride: int = 1, pool: bool = True) -> None:
        """Append a convolution and a ReLU per item of `filters`, then max pooling if `pool`."""
        for filter_count in filters:
            self.add_convolution(filter_count, kernel, stride)
            self.layers.append(nn.ReLU())
        if pool:
            self.layers.append(POOLS[self.dimensions](2))

    def add_normalisation(self) -> None:
        self.layers += [nn.BatchNorm3d(self.channels), nn.ReLU()]

    def add_residual_block(self, filters: int) -> None:
        start = len(self.layers)
        for _ in range(2):
            self.add_normalisation()
            self.add_convolution(filters)
        self.layers[start:] = [Residual(*self.layers[start:])]


def scale_width(units: int, width: float) -> int:
    """Return `units` multiplied by `width`, rounded, and at least 1."""
    return max(1, round(units * width))


def add_alexnet_layers(builder: LayerBuilder) -> None:
    """Nigri et al. 2020, Table I."""
    builder.add_block(32, kernel=11, stride=4)
    builder.add_block(64, kernel=5)
    builder.add_block(128, 128, 128)


def add_vgg16_layers(builder: LayerBuilder) -> None:
    """Nigri et al. 2020, Table I. The 3D form has half the filters."""
    for filters, repeats in ((32, 2), (64, 2), (64, 3), (128, 3), (128, 3)):
        builder.add_block(*[filters if builder.dimensions == 2 else filters // 2] * repeats)


def add_vggnet_layers(builder: LayerBuilder) -> None:
    """VoxCNN of Korolev et al. 2017."""
    for filters, repeats in ((8, 2), (16, 2), (32, 3), (64, 3)):
        builder.add_block(*[filters] * repeats)


def add_resnet_layers(builder: LayerBuilder) -> None:
    """The six-block residual network of Korolev et al. 2017."""
    builder.add_convolution(32)
    builder.add_normalisation()
    builder.add_convolution(32)
    for filters in (64, 64, 128):
        builder.add_normalisation()
        builder.add_convolution(filters, stride=2)
        builder.add_residual_block(filters)
        builder.add_residual_block(filters)
    # The paper's 110 voxels reduce to 14. 100 voxels reduce to 13, so floor mode would drop six.
    builder.layers.append(nn.MaxPool3d(7, ceil_mode=True))


def add_qdl_layers(builder: LayerBuilder) -> None:
    """C128-P-C256-P-C512 of Golkov et al. 2018."""
    builder.add_block(128)
    builder.add_block(256)
    builder.add_block(512, pool=False)


def add_qiu2022_layers(builder: LayerBuilder) -> None:
    """The MRI-only network of Qiu et al. 2022. Its convolutions have no padding and no bias."""
    for filters, kernel, stride, pool in (
        (20, 7, 2, 3),
        (40, 4, 1, 2),
        (80, 3, 1, 2),
        (160, 3, 1, 2),
    ):
        builder.layers += [
            nn.Conv3d(builder.channels, filters, kernel, stride, bias=False),
            nn.MaxPool3d(pool, 2),
            nn.BatchNorm3d(filters),
            nn.LeakyReLU(),
        ]
        builder.channels = filters


@dataclass(frozen=True)
class Architecture:
    add_features: Callable[[LayerBuilder], None]
    hidden_units: tuple[int, ...]
    dropout: float = 0.0
    normalised_head: bool = False
    """Batch normalisation and dropout follow only the first dense layer."""
    global_pooling: bool = False
    covariates: bool = True
    outputs: int = 2
    activation: Callable[[], nn.Module] = nn.ReLU
    """The activation between the dense layers."""
    crop: tuple[slice, ...] = ()
    """The part of the image that affects the output; empty for the full image."""
    scales_inputs: bool = True

    def build_feature_layers(self, spec: NetworkSpec, channels: int) -> nn.Sequential:
        """Return the convolutional layers of `spec`, for `channels` input channels."""
        builder = LayerBuilder(
            channels, dimensions=3 if spec.slice_axis is None else 2, width=spec.width
        )
        self.add_features(builder)
        return nn.Sequential(*builder.layers)

    def build_dense_layers(self, spec: NetworkSpec, input_size: int) -> nn.Sequential:
        """Return the dense layers of `spec`, for `input_size` input features."""
        sizes = [input_size, *(scale_width(units, spec.width) for units in self.hidden_units)]
        layers: list[nn.Module] = []
        for index, (in_features, out_features) in enumerate(pairwise(sizes)):
            layers += [nn.Linear(in_features, out_features), self.activation()]
            if self.normalised_head and index == 0:
                layers += [nn.BatchNorm1d(out_features), nn.Dropout(self.dropout)]
            elif self.dropout and not self.normalised_head:
                layers.append(nn.Dropout(self.dropout))
        return nn.Sequential(*layers, nn.Linear(sizes[-1], self.outputs))


def get_architecture(spec: NetworkSpec) -> Architecture:
    """Return the architecture of `spec`, with one dense layer if `spec.linear_head`."""
    architecture = ARCHITECTURES_BY_NAME[spec.architecture]
    return (
        replace(architecture, hidden_units=(), covariates=False, outputs=1)
        if spec.linear_head
        else architecture
    )


ARCHITECTURES_BY_NAME = {
    "alexnet-2dc": Architecture(add_alexnet_layers, (512, 512), dropout=0.5),
    "alexnet-3d": Architecture(add_alexnet_layers, (512, 512), dropout=0.5),
    "vgg16-2dc": Architecture(add_vgg16_layers, (512, 512), dropout=0.5),
    "vgg16-3d": Architecture(add_vgg16_layers, (512, 512), dropout=0.5),
    "vggnet-3d": Architecture(add_vggnet_layers, (128, 64), dropout=0.7, normalised_head=True),
    "resnet-3d": Architecture(add_resnet_layers, (128,)),
    "qdl": Architecture(add_qdl_layers, (2000,), global_pooling=True, covariates=False, outputs=1),
    # Its pooling drops the last 19, 23 and 19 voxels of FSL's grid, whose first axis runs leftward.
    "qiu2022": Architecture(
        add_qiu2022_layers,
        (100,),
        covariates=False,
        outputs=1,
        activation=nn.LeakyReLU,
        crop=(slice(19, None), slice(195), slice(163)),
        scales_inputs=False,
    ),
}
