"""Rewrites the keywords that apply to one type of value. Each function changes a copy of one subschema in place."""
