"""OpenAI's Responses API, without its state: a client sends the whole conversation each time."""
