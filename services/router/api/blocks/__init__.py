"""What OpenAI's Responses and Anthropic's Messages share: in both, a turn is a list of typed blocks.

A block is a thought, a text, a call or a call's result. Responses calls them items.
"""
