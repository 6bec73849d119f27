"""The model of from_pytorch.ipynb."""

from torch import nn
from torch.nn import functional


class Head(nn.Module):
    def __init__(self, antialias):
        super().__init__()
        self.classify, self.antialias = nn.Conv2d(16, 4, 1), antialias

    def forward(self, features):
        scores = self.classify(features)
        scores = functional.interpolate(scores, (12, 12), mode="bilinear", antialias=self.antialias)
        return scores.softmax(1)


class Segmenter(nn.Module):
    def __init__(self, antialias=True):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
        )
        self.head = Head(antialias)

    def forward(self, image):
        return self.head(self.backbone(image))
