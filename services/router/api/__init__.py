"""The OpenAI API: its routes, and the shapes of its requests and replies."""
