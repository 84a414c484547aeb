"""The routes, and the shapes of requests and replies. Each API is a sub-package; the modules here serve them all."""
