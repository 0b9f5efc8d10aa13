"""Small networks that use every kind of allowed operator, and edits to their model directories."""

import json

import nibabel as nib
import numpy as np
import torch
from nibabel.affines import from_matvec
from torch import nn
from torch.nn import functional

import bids_xai
from bids_xai.files import compute_file_digest

SHAPE = (12, 14, 10)


class ConvolutionNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv3d(1, 4, 3, padding=1),
            nn.BatchNorm3d(4),
            nn.ReLU(),
            nn.MaxPool3d(3, 2, 1, ceil_mode=True),
            nn.Conv3d(4, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
            nn.InstanceNorm3d(4, affine=True),
            nn.PReLU(4),
            nn.ConvTranspose3d(4, 4, 3, 2, 1, output_padding=1),
            nn.GroupNorm(2, 4),
            nn.Hardswish(),
            nn.AvgPool3d(2, ceil_mode=True),
            nn.Upsample(scale_factor=1.5, mode="trilinear"),
            nn.ReplicationPad3d(1),
            nn.Upsample(size=(7, 8, 9)),
            nn.ConstantPad3d((1, -1, 0, 2, 1, 0), 0.5),
            nn.AdaptiveMaxPool3d(4),
            nn.AdaptiveAvgPool3d((2, 3, 2)),
            nn.Flatten(),
            nn.Linear(48, 2),
        )

    def forward(self, images):
        return self.layers(images)


class SliceNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.ReflectionPad2d(1),
            nn.Conv2d(3, 4, 3),
            nn.SiLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.MaxPool2d(2, dilation=2),
            nn.Upsample(scale_factor=2),
            nn.AvgPool2d(3, 2, 1),
            nn.ReplicationPad2d(1),
            nn.AdaptiveMaxPool2d(5),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(2),
            nn.Conv1d(4, 4, 1),
            nn.GLU(1),
            nn.LogSigmoid(),
        )
        self.register_buffer("mask", torch.arange(8).reshape(2, 4) % 3 == 0)
        self.register_buffer("vector", torch.randn(3))

    def forward(self, images):
        slices = torch.stack(images[0, 0, 2:10:2].unbind())[:, None].repeat(1, 3, 1, 1)
        features = self.layers(slices.roll((1, 2), (2, 3)).flip(2))
        features = features[:, self.mask].index_select(0, torch.tensor([3, 0, 1]))
        features = features[[0, 2, 1]].t()
        first, second = features.split([1, 2])
        rows = torch.cat([*second.chunk(2), first.expand(1, 3)])
        vector = rows.mv(self.vector) + torch.addmv(self.vector, rows, self.vector)
        return vector.dot(self.vector).reshape(1, 1)


class AttentionNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Conv3d(1, 8, 4, 4)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 2, bias=False)

    def forward(self, images):
        variance, mean = torch.var_mean(images)
        images = (images - mean) / (variance.sqrt() + images.std() + images.max() - images.min())
        images = torch.where(images > 0, images, images.double().pow(2).float()).clamp(max=3)
        tokens = self.encoder(self.embedding(images).flatten(2).transpose(1, 2))
        scores = torch.baddbmm(tokens[:, :, :1], tokens, tokens.permute(0, 2, 1)).softmax(-1)
        tokens = functional.normalize(scores @ tokens, dim=-1).log_softmax(1).squeeze()
        pooled = tokens.max(0).values + tokens.amin(0) + tokens.logsumexp(0) + tokens.var(0)
        return self.head((pooled + tokens.sum(0) + tokens.mean(0))[None])


NETWORK_CLASSES = (ConvolutionNetwork, SliceNetwork, AttentionNetwork)


def import_network(network, model_directory):
    """Import `network` for a grid of `SHAPE`, and return `model_directory`."""
    affine = from_matvec(10 * np.eye(3), (-60, -88, -40))
    return bids_xai.import_model(
        network,
        model_directory,
        input=nib.Nifti1Image(np.zeros(SHAPE, "f4"), affine),
        intensity="min-max",
        skull_stripped=True,
        classes=["CN", "AD"],
        target="AD",
    )


def edit_json(path, edit):
    """Apply `edit` to the content of a model's JSON file, and keep the checksums valid."""
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    if path.name != "model.json":
        update_checksum(path)


def update_checksum(path):
    checksum = {path.name: compute_file_digest(path)}
    edit_json(path.with_name("model.json"), lambda card: card["checksums"].update(checksum))
