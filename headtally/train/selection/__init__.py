"""The choices at the end of a run: which step to export, and whether to calibrate its bias."""
