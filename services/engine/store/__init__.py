"""The outside store as a tier of the cache. Workers of any layout share it, and it outlives them.

    write   a prompt or a reply is computed ─▶ Lookup ─▶ CopyOut, in a step ─▶ Save                    writer.py
    read    a sequence arrives ─▶ Lookups ─▶ it gets its blocks ─▶ Load ─▶ CopyIn, in a step           reader.py

selection.py chooses what to write, search.py and lookups.py find what to read, and tier.py ties it all to a scheduler.

The store holds *entries*, whose keys and bytes say nothing of ranks, pages or blocks (entries.py). The engine's part
does no I/O: it hands *jobs* (jobs.py) to a driver, whose threads call the store and convert between entries and pages
(driver.py, transcoding.py). No step ever waits for a job.
"""
