"""The workers as the router sees them: discovery, health, routing and failover."""
