"""Finding, decoding and generating images and videos."""
