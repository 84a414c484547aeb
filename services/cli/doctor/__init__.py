"""`transom doctor`: checks this machine, or a running fleet. Each problem comes with its fix."""
