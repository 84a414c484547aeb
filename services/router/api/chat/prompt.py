"""A chat's prompt: its text with each image's placeholders written out, and the tiles that belong among its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from transom.proto.images import Tile, tile_digest
from transom.services.models.vision import VisionSpec
from transom.services.router.errors import ApiError
from transom.services.router.images.processor import NoImages
from transom.services.router.images.tiling import tile_images
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import Chat


@dataclass(frozen=True)
class ChatPrompt:
    """Clients can type a placeholder too. That one is a token like any other special one, and gets no tile."""

    text: str
    vision: VisionSpec | None = None
    pixels: Sequence[tuple[int, bytes]] = ()
    """Those of each tile, with the number of placeholders that come before its own."""
    placeholders: int = 0

    def tiles(self, tokens: list[int], field: str) -> list[Tile]:
        """Place the tiles among the tokens of `text`."""
        vision = self.vision
        if vision is None:
            return []
        places = [place for place, token in enumerate(tokens) if token == vision.placeholder_token]
        if len(places) != self.placeholders:
            raise ApiError(400, f"{field}: the text has something that is taken for an image's placeholder", field)
        return [
            Tile(
                start=places[earlier],
                tokens=vision.tokens_per_tile,
                pixels=pixels,
                digest=tile_digest(pixels, vision.identity),
            )
            for earlier, pixels in self.pixels
        ]


def write_prompt(chat: Chat, model: ServedModel, field: str) -> ChatPrompt:
    """`field` is what the body calls the messages."""
    try:
        urls = chat.image_urls()
        return _with_images(chat, urls, model, field) if urls else ChatPrompt(model.chat_templates.render(chat))
    except ApiError as error:
        if error.param == "messages":
            error.param = field
        raise


def _with_images(chat: Chat, urls: list[str], model: ServedModel, field: str) -> ChatPrompt:
    processor = model.images
    if isinstance(processor, NoImages):
        raise ApiError(400, f"{field}: there is an image, but {processor.reason}", field)
    (first_piece, *later_pieces), positions = model.chat_templates.render_with_images(chat)
    images = tile_images(urls, processor, model.downloads, field)

    # The text is tokenized as a whole, since Gemma's newlines around an image merge with those next to them.
    texts = [first_piece]
    pixels = []
    placeholders = first_piece.count(processor.placeholder)
    for position, piece in zip(positions, later_pieces, strict=True):
        for tile in images[position].tiles:
            pixels.append((placeholders, tile))
            placeholders += processor.vision.tokens_per_tile
        placeholders += piece.count(processor.placeholder)
        texts += [images[position].text, piece]
    return ChatPrompt("".join(texts), processor.vision, pixels, placeholders)
