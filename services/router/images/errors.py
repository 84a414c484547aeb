"""Errors that name the image that is to blame."""

from collections.abc import Iterator
from contextlib import contextmanager

from transom.services.router.errors import ApiError, LimitError


class ImageError(Exception):
    """What is wrong with an image, in words that follow its name. They never quote its URL, which may hold a secret."""


class ImageLimitError(ImageError):
    pass


@contextmanager
def blaming_image(index: int, count: int, field: str) -> Iterator[None]:
    """Turn an ImageError into a 400. `field` is the part of the body that has the images."""
    try:
        yield
    except ImageError as error:
        message = f"{field}: image {index + 1} of {count} {error}"
        if isinstance(error, ImageLimitError):
            raise LimitError(message, field) from None
        raise ApiError(400, message, field, "invalid_image") from None
