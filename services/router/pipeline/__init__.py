"""Runs a preprocessed request on the fleet, and turns its tokens into deltas of text.

Nothing here knows which API the request came through:

    body --api: preprocess--> PreprocessedRequest --choices--> Token --postprocess--> ChoiceDelta --api--> reply
"""
