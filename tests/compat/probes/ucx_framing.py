"""Prints what goes over UCX around the messages: tags, addresses and signatures, and what is read back from them."""

import json

from internals import framing

from transom import TransomError

TRANSFER = 0x7F_1234_5678
PAGE = 0xAB_CDEF


def read(data, transfer_id, secret):
    try:
        sender, connection, payload = framing.split_message(data, transfer_id, secret)
    except TransomError:
        return "refused"
    return [framing.unseal_address(sender).hex(), connection, payload.hex()]


address = framing.seal_address(b"an address")
signed = framing.join_message(address, 3, b"a payload", TRANSFER, b"secret")
without_token = framing.join_message(address, 3, b"a payload", TRANSFER, b"")
found = {
    "page tag": hex(framing.page_tag(TRANSFER, PAGE)),
    "page tag, read": framing.split_tag(framing.page_tag(TRANSFER, PAGE)),
    "message tag": hex(framing.message_tag(TRANSFER)),
    "message tag, read": framing.split_tag(framing.message_tag(TRANSFER)),
    "address": address.hex(),
    "message": signed.hex(),
    "message, read": read(signed, TRANSFER, b"secret"),
    "message, read with another token": read(signed, TRANSFER, b""),
    "message, read as another transfer's": read(signed, TRANSFER + 1, b"secret"),
    "message without a token": without_token.hex(),
    "message without a token, read": read(without_token, TRANSFER, b""),
}
print(json.dumps(found))
