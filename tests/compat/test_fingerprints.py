"""A model keeps its identity to the letter. One more field would split fleets and orphan disk caches."""

from compat.comparison import assert_kept
from compat.fleets import worker_identity


def test_each_config_keeps_its_identity_scopes_and_keys(release, recorded, new_tree):
    old, new = recorded("fingerprints"), new_tree.probe("fingerprints", release / "model_configs.json")
    old_identities = {name: each["identity"] for name, each in old.items()}
    new_identities = {name: each["identity"] for name, each in new.items()}
    # All else is a digest of the identity, and would only hide the cause.
    assert_kept(old_identities, new_identities, "model identities")
    for name, identity in old_identities.items():
        added = sorted(new_identities[name].keys() - identity.keys())
        assert not added, f"the identity of {name} has gained {added}"
    assert_kept(old, new, "fingerprints")


def test_a_worker_reports_the_same_weights_and_transport(recorded, new_servers):
    assert worker_identity(new_servers.worker("generation")) == recorded("worker_identity")
