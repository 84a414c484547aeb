"""How transfers map onto UCX's 64-bit tags, and how a message names its sender and is signed.

    tag       | transfer id: 40 bits | page number: 24 bits, all ones for a message |
    address   | CRC-32: 4 bytes | UCX's address |
    message   | HMAC-SHA-256: 32 bytes | connection: 4 | length of sender: 4 | sender's address | payload |

UCX does not say who sent a message, so the message does. The signature also covers the transfer id.
"""

import hmac
import struct
import zlib

from transom.proto.codec import ProtocolError

_NUMBER_BITS = 24
_MESSAGE = (1 << _NUMBER_BITS) - 1  # the one page number that marks a message instead
_CHECKSUM_BYTES = 4
_SIGNATURE_BYTES = 32
_HEADER = struct.Struct("<II")


def page_tag(transfer_id: int, number: int) -> int:
    return transfer_id << _NUMBER_BITS | number


def message_tag(transfer_id: int) -> int:
    return page_tag(transfer_id, _MESSAGE)


def split_tag(tag: int) -> tuple[int, int | None]:
    """Return the transfer id, and the page number or None for a message."""
    transfer_id = tag >> _NUMBER_BITS
    number = tag & _MESSAGE
    if number == _MESSAGE:
        return transfer_id, None
    return transfer_id, number


def seal_address(ucx_address: bytes) -> bytes:
    """Add a checksum: UCX trusts the addresses that it is given, and a damaged one can crash it."""
    return zlib.crc32(ucx_address).to_bytes(_CHECKSUM_BYTES, "little") + ucx_address


def unseal_address(address: bytes) -> bytes:
    """Check the checksum, and return the address that UCX knows."""
    ucx_address = address[_CHECKSUM_BYTES:]
    if not ucx_address or seal_address(ucx_address) != address:
        raise ProtocolError("the peer's UCX address is damaged")
    return ucx_address


def join_message(sender: bytes, connection: int, payload: bytes, transfer_id: int, secret: bytes) -> bytes:
    """Frame and sign a payload. `connection` is how many endpoints the sender has opened to this peer."""
    body = _HEADER.pack(connection, len(sender)) + sender + payload
    return _signature(body, transfer_id, secret) + body


def split_message(data: bytes, transfer_id: int, secret: bytes) -> tuple[bytes, int, bytes]:
    """Check a message, and return the sender's address, how many endpoints it has opened to us, and the payload."""
    signature = data[:_SIGNATURE_BYTES]
    body = data[_SIGNATURE_BYTES:]
    if len(body) < _HEADER.size:
        raise ProtocolError("the message has no header")
    if not hmac.compare_digest(signature, _signature(body, transfer_id, secret)):
        raise ProtocolError("the message is not signed with this worker's --cluster-token")
    connection, sender_bytes = _HEADER.unpack_from(body)
    payload_start = _HEADER.size + sender_bytes
    sender = body[_HEADER.size : payload_start]
    unseal_address(sender)  # raises if it is damaged
    return sender, connection, body[payload_start:]


def _signature(body: bytes, transfer_id: int, secret: bytes) -> bytes:
    return hmac.digest(secret, transfer_id.to_bytes(8, "little") + body, "sha256")
