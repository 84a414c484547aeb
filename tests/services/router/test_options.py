"""The router's own flags."""

import pytest

from support.servers import run_transom


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--api-key=top secret", "--api-key: must be printable ASCII"),
        pytest.param("--api-key=", "not empty", marks=pytest.mark.wide),
        pytest.param("--allowed-origins=example.com", "like https://", marks=pytest.mark.wide),
        pytest.param("--chat-template=absent", "--chat-template absent: ", marks=pytest.mark.wide),
        pytest.param(f"--ssl-keyfile={__file__}", "needs --ssl-certfile", marks=pytest.mark.wide),
        pytest.param(f"--ssl-certfile={__file__}", "must be a PEM certificate", marks=pytest.mark.wide),
    ],
)
def test_a_bad_option_is_named(option, cause):
    result = run_transom("serve", option)
    assert result.returncode and cause in result.stderr and "secret" not in result.stderr
