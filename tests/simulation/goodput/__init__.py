"""The goodput of four simulated workers, with fixed roles and with `--balance-roles`."""
