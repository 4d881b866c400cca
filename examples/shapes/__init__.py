"""A small Mask R-CNN that learns to segment overlapping shapes."""
