"""Sets a worker up to speculate: finds and loads its drafter, warms it up, and estimates what its steps cost."""
