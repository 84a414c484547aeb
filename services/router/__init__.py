"""The OpenAI API, text, and the choice of workers."""
