"""The layers that families share: specs.py describes each one, and the other modules load and run them."""
