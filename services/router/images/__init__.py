"""From the URL of an image to the tiles that a vision tower takes.

URL --fetching, or data_urls--> file --decoding--> RGB --processor--> tiles, and the text that stands for them

Only `fetching` runs on the event loop. The rest runs in a preprocessor process.
"""
