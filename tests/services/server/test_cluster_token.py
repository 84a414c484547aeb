"""`--cluster-token-file`."""

import pytest

from transom import TransomError
from transom.services.server.cluster_token import with_token_from_file
from transom.services.server.options import ServerOptions


def test_a_token_file_is_made_once_and_read_by_all(tmp_path):
    options = ServerOptions(cluster_token_file=tmp_path / "token")
    first, second = (with_token_from_file(options, may_create=True).cluster_token for _ in range(2))
    assert first == second and len(first) > 40
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]
    (tmp_path / "token").write_text("")
    with pytest.raises(TransomError, match="must hold one word"):
        with_token_from_file(options, may_create=True)
