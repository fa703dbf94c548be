"""How lanes and values become boxes, which a figure and an explorer then draw alike."""
