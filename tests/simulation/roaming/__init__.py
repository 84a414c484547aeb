"""The random fleets in which KV follows the request: migration, reads between peers, a store, and changes of role."""
