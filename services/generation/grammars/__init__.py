"""Holds replies to grammars, with llguidance, which never runs in the worker's own process.

A short grammar can overflow the compiler's stack, or take minutes and gigabytes. It can also compile at once, and take
seconds for a mask in the middle of a reply. So each grammar has a process, which all its replies share:

    the worker's GrammarPool                  the fork server, which has the tokenizer
      |                                         |
      +-- Grammar  <---- tokens, masks ---->    +-- a grammar process, which runs a GrammarHost
      |     +-- a Matcher for each reply        |
      +-- Grammar  <----------------------->    +-- another
"""
