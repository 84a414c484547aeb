"""The one request that every chat API is translated to, and its preprocessing.

body (chat completions, responses, messages) --translate--> ChatRequest --preprocess_chat--> PreprocessedRequest
"""
