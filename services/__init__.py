"""The servers, and the parts that they share."""
