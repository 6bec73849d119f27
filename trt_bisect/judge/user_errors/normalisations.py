"""List the usual means and standard deviations of images."""

from typing import NamedTuple

from trt_bisect.tensors import Array

TOP = 255
# As shares of the range. A cubic filter overshoots, and so do three scales against one.
OVERSHOOT, DARKEST = 0.12, 0.03


class Normalisation(NamedTuple):
    """Holds one value for each channel, or one for all, for pixels from 0 to 255."""

    words: str
    means: tuple[float, ...]
    deviations: tuple[float, ...]


NONE = Normalisation("no mean and std", (0,), (TOP,))
IMAGENET = Normalisation(
    "ImageNet's mean and std", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
)
HALF = Normalisation("a mean and std of 0.5", (127.5,), (127.5,))
CLIP = Normalisation(
    "CLIP's mean and std", (122.770938, 116.746013, 104.093736), (68.500533, 66.632158, 70.323163)
)
CAFFE = Normalisation("Caffe's means", (123.68, 116.779, 103.939), (1,))
CAFFE_ROUNDED = Normalisation("Caffe's rounded means", (123, 117, 104), (1,))
DETECTRON = Normalisation("Detectron's means", IMAGENET.means, (1,))
IMAGENET_MEAN = Normalisation("ImageNet's mean and no std", IMAGENET.means, (TOP,))
COMMONEST = (IMAGENET, HALF, CLIP)
USUAL = (
    *COMMONEST,
    CAFFE,
    Normalisation("Caffe's means in BGR order", CAFFE.means[::-1], (1,)),
    CAFFE_ROUNDED,
    Normalisation("Caffe's rounded means in BGR order", CAFFE_ROUNDED.means[::-1], (1,)),
    IMAGENET_MEAN,
    Normalisation("a mean of 0.5 and no std", HALF.means, (TOP,)),
    Normalisation("a mean of 127.5 and a std of 128", HALF.means, (128,)),
    Normalisation(
        "CIFAR-10's mean and std", (125.307, 122.961, 113.8575), (51.5865, 50.847, 51.255)
    ),
    Normalisation("MNIST's mean and std", (33.3285,), (78.5655,)),
)


def range_used(pixels: Array, beyond: float = 0.002) -> float:
    """Give the share of the range that the pixels take, or 0 if they leave it."""
    low, high = float(pixels.min()) / TOP, float(pixels.max()) / TOP
    return high - low if -beyond <= low and high <= 1 + beyond else 0
