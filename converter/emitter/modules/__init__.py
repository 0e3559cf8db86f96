"""Group instances into classes, and write each class with its constructor."""
