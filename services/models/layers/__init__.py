"""The layers that families share: specs/ describes each one, and the other modules load and run them."""
