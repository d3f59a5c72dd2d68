"""Facetell checks whether the faces in a photo are swapped, edited or generated."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detector.pipeline import Detector

__all__ = ["Detector"]
__version__ = "0.4.0"


def __getattr__(name: str) -> "type[Detector]":
    # Imported on first use, so that `facetell --help` does not wait for PyTorch.
    if name != "Detector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from detector.pipeline import Detector

    return Detector
