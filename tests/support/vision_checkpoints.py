"""Tiny checkpoints that take images, with their processors, and Hugging Face's answers for pictures."""

import numpy as np
import torch
import transformers as hf
from PIL import Image

from support.checkpoints import ROTARY, byte_tokenizer, gemma3_text
from support.reference import TOLERANCE
from transom.proto.images import Tile, tile_digest
from transom.services.models.config import read_spec

TILE_SIZE = 24
TOKENS_PER_TILE = 9
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": TILE_SIZE, "patch_size": 4}
NORMALIZATION = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.3, 0.5, 0.4]}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n\n"
    "{% endfor %}assistant:"
)


def gemma3():
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=special,
    )
    images = hf.Gemma3ImageProcessorPil(size={"height": TILE_SIZE, "width": TILE_SIZE}, **NORMALIZATION)
    processor = hf.Gemma3Processor(images, tokenizer, TEMPLATE.replace("IMAGE", "<start_of_image>"), TOKENS_PER_TILE)
    config = hf.Gemma3Config(
        text_config=gemma3_text(),
        vision_config=TOWER | {"vision_use_head": False},
        mm_tokens_per_image=TOKENS_PER_TILE,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def smolvlm():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))], True)
    sizes = {"size": {"longest_edge": 2 * TILE_SIZE}, "max_image_size": {"longest_edge": TILE_SIZE}}
    images = hf.Idefics3ImageProcessorPil(**sizes, **NORMALIZATION)
    processor = hf.Idefics3Processor(images, tokenizer, TOKENS_PER_TILE, TEMPLATE.replace("IMAGE", "<image>"))
    config = hf.Idefics3Config(
        text_config=ROTARY | {"model_type": "llama", "max_position_embeddings": 4096},
        vision_config=TOWER,
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )
    return config, processor


VISION_MODELS = {"gemma3": gemma3, "smolvlm": smolvlm}


def build_vision_checkpoint(name, folder):
    config, processor = VISION_MODELS[name]()
    model = hf.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.data = noise * 1.2 / parameter[0].numel() ** 0.5
        else:
            # Gemma's own norms add the 1 themselves.
            is_gain = key.endswith("weight") and (name != "gemma3" or "vision_tower" in key)
            parameter.data = 0.3 * noise + is_gain
    model.save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.save_pretrained(folder)
    return folder


def picture(seed, width=40, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


class VisionReference:
    """Hugging Face's processor and eager float32 model. A chat is one user's turn, of texts and pictures."""

    def __init__(self, folder):
        self.folder = folder
        self._processor = hf.AutoProcessor.from_pretrained(folder)
        self._model = hf.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    def inputs(self, parts, **settings):
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        text = self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        return self._processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt", **settings)

    def prompt(self, parts):
        """The chat's tokens and tiles, as a router sends them."""
        vision = read_spec(self.folder).vision
        inputs = self.inputs(parts, do_rescale=False, do_normalize=False)
        tokens = inputs.input_ids[0]
        starts = (tokens == vision.placeholder_token).nonzero()[:: vision.tokens_per_tile, 0].tolist()
        tiles = []
        for start, pixels in zip(starts, inputs.pixel_values.reshape(-1, vision.tile_bytes), strict=True):
            data = pixels.to(torch.uint8).numpy().tobytes()
            digest = tile_digest(data, vision.identity)
            tiles.append(Tile(start=start, tokens=vision.tokens_per_tile, pixels=data, digest=digest))
        return tokens.tolist(), tuple(tiles)

    def greedy(self, parts, count):
        """The tokens of a reply that ignores the end of sequence, and their log-probabilities."""
        inputs = self.inputs(parts)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        output = self._model.generate(**inputs, max_new_tokens=count, **options)
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return best.indices.tolist(), best.values

    def assert_right(self, parts, answer):
        tokens, logprobs = self.greedy(parts, len(answer.tokens))
        assert answer.tokens == tokens
        assert (logprobs - torch.tensor(answer.logprobs)).abs().max() < TOLERANCE
