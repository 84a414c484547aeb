"""Makes what a client constrains a reply with fit for llguidance, which only the workers run.

`enforceable` rewrites a JSON schema, and `constraints` does as much for a regex, a list of choices or a Lark grammar.
docs/grammars.md describes the results.
"""
