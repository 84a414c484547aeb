"""The router: it serves the public API, handles all text, and sends tokens to the workers that it chooses.

Imports go down this list only:

    server            puts the parts together
    api_servers/      runs them in several processes
    app, setup        the routes with their middleware, and what they are built from
    options           the router's flags
    status, api/      the routes, and the shapes of requests and replies
    pipeline/         runs a preprocessed request, whichever API it came through
    text/, images/,   text and images on one side, the workers on the other; none knows another
    fleet/
    tracing           a request's id and outcome
    metrics, errors
"""
