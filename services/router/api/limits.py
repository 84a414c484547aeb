"""The limits on one request. docs/api.md states them."""

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20
"""For a model that takes images, which base64 makes a third larger."""
MAX_OPENING_BRACKETS = 250_000
MAX_COMMAS = 1_250_000
MAX_PROMPTS = 2048
MAX_N = 128
MAX_CHOICES = 8192
MAX_MESSAGES = 16384
MAX_PAST_CALLS = 32768
"""The tool calls in all messages together."""
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARACTERS = 128
TOOL_NAME_PATTERN = r"^[A-Za-z0-9_.:/-]+$"
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_GBNF_RULES = 256
MAX_GBNF_CHARACTERS = 32 << 10
MAX_FIELDS = 1024
"""Of an object that the API defines, such as the body or a message. Those that it does not know count too."""
MAX_PROMPT_TOKENS = 1 << 22
"""Of all prompts together."""
MAX_TOKENIZED_TOKENS = 1 << 20
"""Of a text that is only counted, or is then truncated, unless `max_model_len` is more."""
MAX_DETOKENIZED_BYTES = MAX_BODY_BYTES
"""The text of the token ids that `/detokenize` is given, or that `echo` returns."""

# Of a reply that is not streamed, which the router has to hold.
MAX_REPLY_BYTES = 192 << 20
MAX_REPLY_TOKENS = 1 << 25
MAX_REPLY_LOGPROBS = 1 << 22
"""A token's own counts, and each of its alternatives. A stream is held to this for its echoed prompts."""

# A chat template is a program, whose cost no limit on its input can bound.
PREPROCESSING_SECONDS = 10
PREPROCESSING_SECONDS_PER_MIB = 2
PREPROCESSING_BYTES = 208 << 20
PREPROCESSING_BYTES_PER_TOKEN = 256
# What a body with images gets on top of that. The processors hold several copies of the image that they are at.
IMAGE_SECONDS = 60
IMAGE_BYTES = 256 << 20
IMAGE_BYTES_PER_PIXEL = 24
