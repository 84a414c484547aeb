"""A store's URL as users write it, and what is shown of it."""

import pytest
from click.testing import CliRunner

from transom.services.cli.main import transom
from transom.services.engine.options import WorkerOptions
from transom.services.kvstore.url import StoreUrl

USUAL = {"host": "h", "port": 6379, "db": 0, "ssl": False}


@pytest.mark.parametrize(
    ("url", "arguments"),
    [
        ("redis://h", {}),
        (" Valkey://h:7/ ", {"port": 7}),
        ("redis://[::1]:7/3", {"host": "::1", "port": 7, "db": 3}),
        ("redis://:sesame@h", {"password": "sesame"}),
        ("redis://sesame@h", {"password": "sesame"}),
        ("redis://me:sesame%40%25@h/1", {"username": "me", "password": "sesame@%", "db": 1}),
        ("redis://:a/b#c@d:sesame+=@h", {"password": "a/b#c@d:sesame+="}),
        ("redis://h?password=a@sesame&db=2", {"password": "a@sesame", "db": 2}),
        ("rediss://h?ssl_ca_certs=/ca.pem", {"ssl": True, "ssl_ca_certs": "/ca.pem"}),
        ("valkeys://h", {"ssl": True}),
    ],
)
def test_a_url_is_read_and_its_password_is_never_shown(url, arguments):
    options = WorkerOptions(kv_store=url)
    settings = options.kv_store_settings
    assert settings.url.valkey_arguments() == USUAL | arguments
    quoted = settings.url.without_secrets(f"{url.strip()} refused {arguments.get('password')}")
    assert "sesame" not in f"{options} {options.model_dump()} {settings} {settings.url} {quoted}"


def test_an_empty_url_is_no_store():
    assert WorkerOptions(kv_store="").kv_store_settings is None


def test_the_secrets_in_a_plugins_query_are_not_shown():
    url = StoreUrl.parse("s3://bucket/kv?region=north&secret_key=ses%61me")
    assert url.without_secrets(f"{url}: north refused sesame") == "s3://bucket/kv: north refused ***"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (":sesame@h:6379", "must be a URL such as"),
        ("redis://:sesame@h\x1b[2J", "must be a URL such as"),
        ("redis://:sesame@", "needs one host"),
        ("redis://:sesame@a,b", "needs one host"),
        ("redis://me:sesame", "its port must be a number"),
        ("redis://:sesame@h:65536", "its port must be a number"),
        ("redis://:sesame@h/kv", "its database must be a number"),
        ("redis://:sesame@h?db=-1", "its database must be a number"),
        ("redis://h?sesame=1", "redis:// takes no parameters but db, username, password"),
        ("redis://:sesame@h?ssl_ca_certs=/ca.pem", "redis:// takes no parameters but"),
        ("rediss://:sesame@h?ssl_cert_reqs=no", "its ssl_cert_reqs must be required or none"),
    ],
)
def test_a_malformed_url_is_refused_and_not_quoted(url, cause):
    result = CliRunner().invoke(transom, ["context", "m"], env={"TRANSOM_KV_STORE": url})
    assert result.exit_code == 2
    assert f"--kv-store: {cause}" in result.output and "(from TRANSOM_KV_STORE)" in result.output
    assert "sesame" not in result.output
