"""Decides when a worker is to change its role, for `--balance-roles`. No I/O, no clock."""
