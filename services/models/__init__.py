"""Turns a checkpoint into a decoder.

    config.json --- a file in families/ ---> ModelSpec ---+--> identity, cache layout, `transom plan`
                                                          |
    *.safetensors --- loading/ ---------------------------+--> Decoder, which is made of layers/

The upper path imports no torch, so that the router and `transom plan` start without it.
"""
