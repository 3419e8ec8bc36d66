"""From a block to a drawing: folding, the picture of what is unfolded, and its layout."""
