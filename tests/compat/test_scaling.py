"""A worker of the first release has no route to change its role or to reset its cache, and the router says so."""


def test_an_old_worker_is_named_as_one_that_cannot_change_or_reset(old_servers, new_servers):
    router = new_servers.router(old_servers.worker("context"), old_servers.worker("generation"))
    context, _ = router.get("/cluster_info").json()["workers"]
    refusal = router.post("/workers/role", json={"url": context["url"], "role": "generation"})
    assert refusal.status_code == 409 and "of a release" in refusal.text

    reset = router.post("/reset_prefix_cache").json()
    assert not reset["success"]
    assert ["of a release" in worker["problem"] for worker in reset["workers"]] == [True, True]
