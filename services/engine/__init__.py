"""What every worker is made of: the scheduler, the step loop, and the engine that joins them to its roles."""
