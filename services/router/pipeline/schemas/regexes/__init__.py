"""Translates the regexes of JavaScript and Python to Rust's, which llguidance reads.

A client's regex is never compiled or matched here: a few hundred characters can take seconds for either.
"""
