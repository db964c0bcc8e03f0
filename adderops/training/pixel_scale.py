"""From stored pixel values to levels from 0 to 255.

A file's type does not say which values are black and white: 16 bits often hold 10 or 12. Nor does it say what
lies behind a transparent image. The training set decides both, once. All other images take that scale, or are
refused where it plainly is not theirs.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Range = tuple[float, float]  # the values of black and white
T = TypeVar("T")

_UNIT, _BYTE, _WORD = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
# Fractional pixels up to this could be a dark image on the scale of 255, or one that overshoots 1.
_AMBIGUOUS_PEAK = 16
# A picture in less than this share of the range is drowned by outliers, such as -9999 for missing data.
_LEAST_DETAIL = 2**-12
# Grey levels, in order of preference. The last three are for sets with both white and black shapes.
_BACKGROUNDS = (255, 0, 128, 192, 64)
# A shape is faint if it is on average this few levels from the background, and lost if it is so everywhere.
_FAINT, _LOST = 48, 4


class PixelScale(NamedTuple):
    """The defaults are those of ordinary photographs. Checkpoints store the fields."""

    range: Range | None = None  # of pixels that are not 8-bit, if there are any
    background: int = 255
    has_8_bit: bool = True


class Scaling(NamedTuple):
    """What is known before a set is read. The user's options win, and are not checked against the images."""

    trained: PixelScale | None = None  # None: this set decides
    pixel_range: Sequence[float] | None = None
    background: int | None = None
    format_1: bool = False  # for a run that began before scales were stored


DECIDING = Scaling()
AS_8_BIT = Scaling(PixelScale())


class Raster(NamedTuple):
    """Values as stored, with channels last, of one image or several."""

    colour: np.ndarray
    alpha: np.ndarray | None = None  # from 0 to 1, in one channel


class Survey(NamedTuple):
    """The images of a set that bear on its scale. Messages name an image by its key."""

    source: str
    has_8_bit: bool
    wide: Sequence[Any]  # the keys of those that are not 8-bit
    transparent: Sequence[Any]
    read: Callable[[Any], Raster]

    def map(self, measure: Callable[[Any, Raster], T], keys: Sequence[Any]) -> list[T]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(lambda key: measure(key, self.read(key)), keys))


class _Extent(NamedTuple):
    key: Any
    is_float: bool
    low: float
    high: float
    detail: float  # the spread of the values between those two


def check_options(pixel_range: Sequence[float] | None, background: int | None) -> None:
    if pixel_range is not None and not 0 < pixel_range[1] - pixel_range[0] < np.inf:
        raise ValueError(f"--pixel-range takes two finite numbers, the lower first, got {list(pixel_range)}")
    if background is not None and not 0 <= background <= 255:
        raise ValueError(f"--background takes a grey level from 0 to 255, got {background}")


def of_run(
    checkpoint: Mapping[str, Any], pixel_range: Sequence[float] | None = None, background: int | None = None
) -> Scaling:
    """How a run reads images, with options that replace its own."""
    stored, settings = checkpoint["pixel_scale"], checkpoint["settings"]
    if stored is None:
        return Scaling(PixelScale(), pixel_range, background, pixel_range is None and background is None)
    background = settings["background"] if background is None else background
    return Scaling(PixelScale(**stored), pixel_range or settings["pixel_range"], background)


def choose(survey: Survey, scaling: Scaling) -> PixelScale:
    scale = PixelScale(_range(survey, scaling), has_8_bit=survey.has_8_bit)
    if scaling.background is not None:
        return scale._replace(background=scaling.background)
    return scale._replace(background=_background(survey, scale, scaling.trained))


def levels(raster: Raster, scale: PixelScale, clip: bool) -> np.ndarray:
    """As float32, so that no level is lost. Without `clip`, pixels may lie beyond black and white."""
    black, white = _BYTE if raster.colour.dtype == np.uint8 or scale.range is None else scale.range
    values = (raster.colour.astype(np.float64) - black) * (255 / (white - black))
    if clip:
        values = values.clip(0, 255)
    if raster.alpha is not None:
        values = values * raster.alpha + scale.background * (1 - raster.alpha)
    return values.astype(np.float32)


def _range(survey: Survey, scaling: Scaling) -> Range | None:
    source, trained = survey.source, scaling.trained
    extents = survey.map(_extent, survey.wide)
    for each in extents:
        if not np.isfinite([each.low, each.high]).all():
            raise ValueError(
                f"{source}: pixels must be finite, but those of image {each.key} run "
                f"from {each.low:g} to {each.high:g}"
            )
    if scaling.pixel_range is not None:
        return scaling.pixel_range[0], scaling.pixel_range[1]
    only_wide = trained.range if trained and not trained.has_8_bit else None
    if survey.has_8_bit and only_wide and only_wide not in (_UNIT, _BYTE, _WORD):
        raise ValueError(
            f"{source} has 8-bit images, but the training pixels run {_span(only_wide)}, and it is unknown "
            "how those map to 8 bits. Save both alike, or pass --pixel-range BLACK WHITE"
        )
    if not extents:
        return None
    if trained is None:
        chosen = _fitting_range(extents)
        _check_detail(source, extents, chosen)
    else:
        chosen = trained.range or _usual_range(source, extents)
    for is_float in (False, True):  # a folder may hold both
        if alike := [each for each in extents if each.is_float == is_float]:
            _check_fit(source, alike, chosen)
    return chosen


def _extent(key: Any, raster: Raster) -> _Extent:
    colour = raster.colour
    low, high = colour.min(), colour.max()
    between = colour[(colour > low) & (colour < high)]
    detail = float(between.max()) - float(between.min()) if between.size else 0.0
    return _Extent(key, colour.dtype.kind == "f", float(low), float(high), detail)


def _bounds(extents: Sequence[_Extent]) -> Range:
    return min(each.low for each in extents), max(each.high for each in extents)


def _span(bounds: Range) -> str:
    return f"from {bounds[0]:g} to {bounds[1]:g}"


def _fitting_range(extents: Sequence[_Extent]) -> Range:
    """A customary range if the pixels suit one, and otherwise their own."""
    low, high = _bounds(extents)
    is_float = any(each.is_float for each in extents)
    if low >= 0 and is_float and 1 / 255 <= high <= 1:
        return _UNIT
    if low >= 0 and high <= 255 and (not is_float or high > _AMBIGUOUS_PEAK):
        return _BYTE
    # Augmentation pads with black, which must not lie far below all the pixels.
    if not is_float and 0 <= low <= high / 2:
        return 0.0, 2.0 ** int(high).bit_length() - 1
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))


def _usual_range(source: str, extents: Sequence[_Extent]) -> Range:
    """For a model that knows only 8-bit images. Dark 16-bit images look like 12-bit ones."""
    if (found := _fitting_range(extents)) in (_UNIT, _BYTE, _WORD):
        return found
    raise ValueError(
        f"{source}: pixels run {_span(_bounds(extents))}, but the model's training images are 8-bit. "
        "Say which values are black and white with --pixel-range BLACK WHITE, or save them before normalising"
    )


def _check_detail(source: str, extents: Sequence[_Extent], chosen: Range) -> None:
    details = [each.detail for each in extents if each.detail]
    if details and (typical := statistics.median(details)) < _LEAST_DETAIL * (chosen[1] - chosen[0]):
        extreme = max(extents, key=lambda each: max(-each.low, each.high))
        raise ValueError(
            f"{source}: the pixels of image {extreme.key} run {_span((extreme.low, extreme.high))}, but "
            f"a typical image varies by only {typical:g}. Clip the outliers with --pixel-range BLACK WHITE"
        )


def _check_fit(source: str, extents: Sequence[_Extent], chosen: Range) -> None:
    """A few pixels beyond the range are ordinary. Most images far beyond it are on another scale."""
    (black, white), (low, high) = chosen, _bounds(extents)
    margin = (white - black) / 2
    beyond = sum(each.low < black - margin or each.high > white + margin for each in extents)
    fractions = extents[0].is_float and low >= 0 and 0 < high <= 1 and white - black > _AMBIGUOUS_PEAK
    # Dark images have no common peak. Several that stop at just 1 or 255 have that for white.
    is_saturated = low >= 0 and high in (1, 255) and sum(each.high == high for each in extents) > 1
    if 2 * beyond >= len(extents) or fractions or (is_saturated and white - black > 1.5 * high):
        raise ValueError(
            f"{source}: pixels run {_span((low, high))}, but the training set's scale runs {_span(chosen)}. "
            "Save all images on one scale, or pass --pixel-range BLACK WHITE if they are"
        )


def _background(survey: Survey, scale: PixelScale, trained: PixelScale | None) -> int:
    candidates = _BACKGROUNDS if trained is None else (trained.background,)

    def contrasts(key: Any, raster: Raster) -> np.ndarray:
        """The mean and the greatest contrast of the image's shape with each candidate."""
        if raster.alpha is None or raster.alpha.min() == raster.alpha.max():
            return np.full((len(candidates), 2), np.inf)
        visible = raster.alpha[..., 0] > 0
        colour, alpha = levels(Raster(raster.colour[visible]), scale, False), raster.alpha[visible][:, 0]
        distances = (np.abs(colour - level).max(1) * alpha for level in candidates)
        return np.array([(each.sum() / alpha.sum(), each.max() / alpha.max()) for each in distances])

    found = np.reshape(survey.map(contrasts, survey.transparent), (-1, len(candidates), 2))
    faint, lost = found[..., 0] < _FAINT, found[..., 1] < _LOST
    best = min(range(len(candidates)), key=lambda index: (lost[:, index].sum(), faint[:, index].sum()))
    if vanishing := np.flatnonzero(lost[:, best]).tolist():
        raise ValueError(
            f"{survey.source}: the transparent image {survey.transparent[vanishing[0]]} would "
            f"vanish on the training set's background, grey level {candidates[best]}. "
            "Choose one from 0 to 255 with --background"
        )
    return candidates[best]
