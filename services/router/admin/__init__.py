"""Changes to the fleet: adding and removing workers, changing their roles, and emptying their caches."""
