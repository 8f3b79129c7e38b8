"""A second opinion on whether the counted regions of an image show people."""
