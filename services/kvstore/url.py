"""Reads a store's URL. No message from here quotes any of it, since a typo can put the password anywhere."""

import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

VALKEY_SCHEMES = ("redis", "rediss", "valkey", "valkeys")
_VALKEY_PORT = 6379
_TLS_PARAMETERS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_PARAMETERS = ("db", "username", "password")
_SECRET_PARAMETER = re.compile(r"(?i)pass|pwd|secret|token|key|sig|auth|cred")
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?P<rest>.*?)(?:\?(?P<query>[\w.-]+=.*))?")
_LOCATION = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[^/]*))?(?:/(?P<db>.*))?", re.ASCII
)


@dataclass(frozen=True)
class StoreUrl:
    """As text, it is the URL without its credentials and its query."""

    scheme: str
    location: str
    credentials: str = field(repr=False)
    parameters: dict[str, str] = field(repr=False)
    text: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = _URL.fullmatch(text)
        if parts is None or not text.isprintable():
            raise ValueError("must be a URL such as redis://HOST:6379")
        # Not urlsplit, which would end the credentials at a password's / or #.
        credentials, _, location = parts["rest"].rpartition("@")
        pairs = [pair.partition("=") for pair in (parts["query"] or "").split("&") if pair]
        parameters = {name: value for name, _, value in pairs}
        return cls(parts["scheme"].lower(), location, credentials, parameters, text)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.location.partition('?')[0]}"

    def without_secrets(self, message: str) -> str:
        """A connector's errors may quote its URL, or a part of it."""
        secrets = [value for name, value in self.parameters.items() if _SECRET_PARAMETER.search(name)]
        secrets.append(self._user_and_password()[1])
        message = message.replace(self.text, str(self))
        for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
            message = message.replace(secret, "***")
        return message

    def valkey_arguments(self) -> dict[str, Any]:
        """What redis-py needs to connect. Its own parser takes a mistyped database for 0, and any parameter at all."""
        location = _LOCATION.fullmatch(self.location)
        if location is None:
            raise ValueError(f"needs one host, as in {self.scheme}://:PASSWORD@HOST:6379/0")
        port = location["port"] or str(_VALKEY_PORT)
        if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) <= 65535:
            raise ValueError("its port must be a number from 1 to 65535")

        has_tls = self.scheme in ("rediss", "valkeys")
        known = _PARAMETERS + _TLS_PARAMETERS if has_tls else _PARAMETERS
        if not set(self.parameters).issubset(known):
            raise ValueError(f"{self.scheme}:// takes no parameters but {', '.join(known)}")
        user, password = self._user_and_password()
        in_place = {"db": (location["db"] or "").rstrip("/") or "0", "username": user, "password": password}
        given = {name: unquote(value) for name, value in (in_place | self.parameters).items() if value}
        database = given.get("db", "")
        if not re.fullmatch(r"[0-9]{1,9}", database):
            raise ValueError("its database must be a number, as in redis://HOST:6379/0")
        if given.get("ssl_cert_reqs", "required") not in ("required", "none"):
            raise ValueError("its ssl_cert_reqs must be required or none")
        host = location["ipv6"] or location["name"]
        return {**given, "host": host, "port": int(port), "db": int(database), "ssl": has_tls}

    def _user_and_password(self) -> tuple[str, str]:
        """One word by itself is a password, as it is for valkey-cli."""
        user, colon, password = self.credentials.partition(":")
        return (user, password) if colon else ("", user)
