"""OpenAI's API: completions, chat completions and models, with `/tokenize` and `/detokenize` in the same style."""
