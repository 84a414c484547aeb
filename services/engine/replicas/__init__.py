"""What makes the data-parallel replicas of `--data-parallel-size` one worker.

Each replica's first rank is a whole worker process, with its own engine, link and port. The first replica has the
worker's port, where it lists the others for routers, and answers probes and scrapes for all.
"""
