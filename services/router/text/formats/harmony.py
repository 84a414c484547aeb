"""gpt-oss's harmony format, in which thoughts, content and calls are all messages, and a header tells which.

The prompt has already begun the first header:

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>CONTENT BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>CONTENT<|return|>
"""

from transom.services.router.text.formats.calls import CallFormat
from transom.services.router.text.formats.thoughts import Stage, ThoughtFormat

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

ASSISTANT = f"{START}assistant"
ANALYSIS = f"{CHANNEL}analysis"
ANALYSIS_HEADER = f"{ANALYSIS}{MESSAGE}"
COMMENTARY_HEADER = f"{CHANNEL}commentary{MESSAGE}"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
FINAL_JSON_HEADER = f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}"

THOUGHT = ThoughtFormat(ANALYSIS_HEADER, f"{END}{ASSISTANT}")
CALLS = CallFormat(
    f" to=functions.$name{CHANNEL}commentary json{MESSAGE}$arguments",
    separator=f"{CALL}{ASSISTANT}",
    variants=(
        f" to=functions.$name{CHANNEL}commentary {CONSTRAIN}json{MESSAGE}$arguments",
        f" to=functions.$name{CHANNEL}commentary{MESSAGE}$arguments",
        f"{CHANNEL}commentary to=functions.$name {CONSTRAIN}json{MESSAGE}$arguments",
        f"{CHANNEL}commentary to=functions.$name{CONSTRAIN}json{MESSAGE}$arguments",
        f"{CHANNEL}commentary to=functions.$name json{MESSAGE}$arguments",
        f"{ANALYSIS} to=functions.$name{MESSAGE}$arguments",
    ),
    end_of_turn=CALL,
)


def stage_after(prompt: str, continued: str | None) -> Stage:
    """Tell whether a prompt ends in a header, in a thought or in content."""
    if continued:
        return Stage.ANSWERING
    if prompt.endswith(ANALYSIS_HEADER):
        return Stage.THINKING
    return Stage.ANSWERING if prompt.endswith(MESSAGE) else Stage.UNDECIDED
