"""What both workers share: the scheduler, the KV tensor, the step loop, the HTTP shell."""
