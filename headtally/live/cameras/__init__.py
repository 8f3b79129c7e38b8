"""One camera: its connection, its latest frame, its faults and its schedule."""
