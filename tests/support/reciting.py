"""A tiny real Llama that recites a script, so that real tokens pass through real workers, grammars and the router.

A script maps cues to replies. Of the cues that occur in a prompt, the one that is last in the script chooses the reply:

    {"Oslo?": "<tool_call>...</tool_call>", "drizzle": "Take a coat."}

The weights are set, not trained. A token is coded as the bits of its id, and the residual stream has a slot for each of
several codes. In the one layer, a head for each distance copies the code of the token that far back, and one more head
copies that of the cue. The MLP is a table, with a unit for each place in each reply, which writes the next code.
"""

import math

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TOKENS_PER_BLOCK = 4
SERVING = ["--dtype=float32", f"--tokens-per-block={TOKENS_PER_BLOCK}", "--kv-cache-size=32MiB", "--threads=1"]
"""The options that it needs. Narrower numbers would blur its attention."""
POSITIONS = 1 << 16

_BITS = 16
_ROTARY_PAIRS = _BITS // 2
_ROPE_THETA = 1e8
_SHORTEST_MEMORY = 8
_SHARPNESS = 200.0
# Beside so large an epsilon the stream's own size is nothing, so each norm passes its input on unchanged.
_NORM_GAIN = 1e6

# The residual stream. After these slots come those of the recent tokens, beginning with the present one.
_ONE, _CUE_RANK = 0, 1
_CUE, _NEXT, _FIRST_RECENT = 1, 2, 3


def save_reciter(folder, script, tokenizer):
    """Write the checkpoint to `folder`. Each cue becomes a token, and each reply ends in the tokenizer's EOS.

    A prompt that ends with the beginning of its reply gets the rest of it, and one without a cue gets only the EOS.
    """
    tokenizer.add_tokens(list(script))
    assert len(tokenizer) <= 1 << _BITS
    replies = {
        tokenizer.convert_tokens_to_ids(cue): [
            *tokenizer.encode(text, add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        for cue, text in script.items()
    }
    memory = _SHORTEST_MEMORY
    while (table := _table(replies, memory)) is None:
        memory += 2

    model = _blank_model(tokenizer, memory, units=len(table))
    with torch.no_grad():
        _set_embeddings(model, list(replies), tokenizer.eos_token_id)
        _set_attention(model.model.layers[0].self_attn, memory)
        _set_mlp(model.model.layers[0].mlp, table, tokenizer.eos_token_id)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def small_tokenizer(texts, chat_template, eos, special_markers=(), plain_markers=()):
    """Train a byte-level BPE on `texts`. Each marker is one token; any other mark is cut up as text is."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens([eos, *special_markers])
    tokenizer.add_tokens(list(plain_markers))
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos, chat_template=chat_template)


def _table(replies, memory):
    """Map each cue and the tokens said last to the next token. Return None if `memory` tokens do not decide that."""
    table = {}
    for cue, tokens in replies.items():
        for place, token in enumerate(tokens):
            recent = tuple(reversed(tokens[max(0, place - memory) : place]))
            if table.setdefault((cue, recent), token) != token:
                return None
    return table


def _blank_model(tokenizer, memory, units):
    config = hf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=memory * _BITS * 3 // 2,
        intermediate_size=units,
        num_hidden_layers=1,
        num_attention_heads=memory,
        num_key_value_heads=1,
        head_dim=_BITS,
        max_position_embeddings=POSITIONS,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_THETA},
        rms_norm_eps=_NORM_GAIN**2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = hf.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        parameter.data.fill_(_NORM_GAIN if "norm" in name else 0)
    return model


def _slot(number):
    return slice(number * _BITS, (number + 1) * _BITS)


def _code(tokens):
    """Write token ids in binary, with 1 and -1."""
    bits = (torch.as_tensor(tokens)[..., None] >> torch.arange(_BITS)) & 1
    return 2.0 * bits - 1


def _set_embeddings(model, cues, eos):
    codes = _code(torch.arange(model.config.vocab_size))
    embeddings = model.model.embed_tokens.weight
    embeddings[:, _ONE] = 1
    embeddings[cues, _CUE_RANK] = torch.arange(1.0, len(cues) + 1)
    embeddings[:, _slot(_NEXT)] = _code(eos)
    embeddings[:, _slot(_FIRST_RECENT)] = codes
    model.lm_head.weight[:, _slot(_NEXT)] = codes * _SHARPNESS / 8


def _set_attention(attention, memory):
    """Head 0 finds the cue of the highest rank, by the rotary pair that hardly turns. Head d looks d tokens back."""
    gain = _SHARPNESS * math.sqrt(_BITS)
    still_pair = _ROTARY_PAIRS - 1
    queries = attention.q_proj.weight.view(memory, _BITS, -1)
    attention.k_proj.weight[:still_pair, _ONE] = 1
    attention.k_proj.weight[still_pair, _CUE_RANK] = 1
    attention.v_proj.weight[:, _slot(_FIRST_RECENT)] = torch.eye(_BITS)

    queries[0, still_pair, _ONE] = gain
    attention.o_proj.weight[_slot(_CUE), _slot(0)] = torch.eye(_BITS)
    frequencies = _ROPE_THETA ** (-torch.arange(still_pair) / _ROTARY_PAIRS)
    for distance in range(1, memory):
        # A query that is turned back by this distance lines up with the key that is so far behind it.
        angles = -distance * frequencies
        queries[distance, :still_pair, _ONE] = gain * angles.cos()
        queries[distance, _ROTARY_PAIRS:-1, _ONE] = gain * angles.sin()
        attention.o_proj.weight[_slot(_FIRST_RECENT + distance), _slot(distance)] = torch.eye(_BITS)


def _set_mlp(mlp, table, eos):
    """A unit is 1 if all its codes match, and otherwise 0.

    Those for the first places of a reply ask for few tokens, and can match along with one that asks for more. So a unit
    takes back what the next shorter match has written, and the longest has the last word.
    """
    for unit, ((cue, recent), token) in enumerate(table.items()):
        gate = mlp.gate_proj.weight[unit]
        gate[_slot(_CUE)] = _code(cue)
        for distance, earlier in enumerate(recent):
            gate[_slot(_FIRST_RECENT + distance)] = _code(earlier)
        gate[_ONE] = 1 - gate.abs().sum()
        gate *= _SHARPNESS
        mlp.up_proj.weight[unit, _ONE] = 1 / _SHARPNESS

        shorter_matches = [(cue, recent[:length]) for length in reversed(range(len(recent)))]
        overruled = next((table[match] for match in shorter_matches if match in table), eos)
        mlp.down_proj.weight[_slot(_NEXT), unit] = _code(token) - _code(overruled)
