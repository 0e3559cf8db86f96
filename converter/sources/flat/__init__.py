"""For sources that hold one flat graph: give it its modules back."""
