"""What every process shares: the HTTP shell, its life cycle, auth, logs and their options."""
